"""The front end: OpenAI's routes, and everything that deals in text."""
