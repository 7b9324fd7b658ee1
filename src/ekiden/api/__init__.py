"""HTTP only: routes, wire formats and pages. `LLM` uses none of this.

`app` lists the routes. To follow a request, start at `openai.chat.create_chat_completion`.
"""
