"""Everything between text and token ids, with no HTTP.

A request comes from `ekiden.api` or `LLM`. `input_processor` turns it into token ids, `async_llm`
submits it to `engine_client`, and `output_processor` turns the outputs into text.
"""
