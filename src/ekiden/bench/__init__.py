"""The load test behind `ekiden bench`. It needs only OpenAI's API from a server."""
