"""`/tokenize` and `/detokenize`, in vLLM's format."""

from ekiden.api.openai.replies import Json
from ekiden.api.openai.request_parsing import read_conversation, read_flag
from ekiden.errors import InvalidRequestError
from ekiden.frontend.fields import checks, limits
from ekiden.frontend.fields.checks import Fields
from ekiden.frontend.input_processor import InputProcessor


def tokenize(fields: Fields, intake: InputProcessor) -> Json:
    """A text may be longer than the model's context: finding that out is what this is for."""
    tokenizer, chat = intake.tokenizer, "messages" in fields
    if chat == ("prompt" in fields):
        raise InvalidRequestError("Send either prompt or messages.", "prompt")
    text = tokenizer.template.render(read_conversation(fields)) if chat else fields["prompt"]
    text = checks.string("messages" if chat else "prompt", text, limits.MAX_TOKENIZED_CHARACTERS)
    labelled = read_flag(fields, "return_token_strs")
    tokens = tokenizer.encode(text, read_flag(fields, "add_special_tokens", not chat))
    return {
        "count": len(tokens),
        "max_model_len": intake.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(tokenizer.label, tokens)) if labelled else None,
    }


def detokenize(fields: Fields, intake: InputProcessor) -> Json:
    listed = checks.array("tokens", fields.get("tokens"), limits.MAX_DETOKENIZED_TOKENS)
    tokens = [checks.integer("tokens", token, 0, intake.vocab_size - 1) for token in listed]
    return {"prompt": intake.tokenizer.decode(tokens, skip_special_tokens=False)}
