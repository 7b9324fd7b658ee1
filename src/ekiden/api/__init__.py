"""The routes, their wire formats and the pages. `LLM` uses none of this."""
