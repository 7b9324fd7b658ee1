"""What a request may say, and its limits. Each reader names the field at fault."""
