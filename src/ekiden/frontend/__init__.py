"""The front end: OpenAI's routes, and everything that deals in text.

A request comes in through `http`, or from `LLM`, and `frontend` is the one way on from there.
`intake` turns it into token ids, `workers` has it run, and `generation` turns the outputs into
text. `fields` and `text` hold the parts that those are made of.
"""
