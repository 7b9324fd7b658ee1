"""The ekiden command: one file for each subcommand."""
