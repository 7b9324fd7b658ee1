"""The schemas of request bodies. Their ranges come from the code that enforces them."""

from ekiden import sampling_params
from ekiden.api.openapi.shapes import (
    COUNT,
    FLAG,
    OBJECT,
    Schema,
    array,
    either,
    note,
    one_of,
    record,
    ref,
    span,
    table,
    text,
)
from ekiden.frontend.fields import limits
from ekiden.frontend.fields.messages import ROLES
from ekiden.frontend.fields.tools import NAME_PATTERN
from ekiden.speech.encoding import FORMATS

_TOP = span("integer", 0, limits.MAX_LOGPROBS)
_FUNCTION = {"type": one_of("function")}
_NAMED_TOOL = record(_FUNCTION, function=record(name=text()))

_CONVERSATION = {
    "tools": array(ref("Tool"), limits.MAX_TOOLS),
    "tool_choice": ref("ToolChoice"),
    "parallel_tool_calls": FLAG | {"default": True},
    "add_generation_prompt": FLAG | {"default": True},
    "continue_final_message": FLAG,
    "chat_template_kwargs": note(OBJECT, "Variables for the chat template."),
}
_VOICE = note(
    either(text(), record(id=text())),
    "A served voice. OpenAI's names, and none at all, mean the first.",
)
_SPOKEN = {
    "modalities": note(
        array(one_of("text", "audio"), 2, minItems=1, uniqueItems=True),
        "audio needs a server with --voice or --pipeline.",
    ),
    "audio": record(
        {"voice": _VOICE, "format": note(one_of(*FORMATS), "By default wav, or streamed pcm16.")}
    ),
}
_MESSAGES = array(ref("Message"), limits.MAX_MESSAGES, minItems=1)


def schemas(model: str) -> dict[str, Schema]:
    named = {"model": one_of(model)}
    prompt = either(text(minLength=1), array(COUNT, minItems=1))
    chat = {"logprobs": FLAG, "top_logprobs": _TOP, "reasoning_effort": one_of("none")}
    chat |= _SPOKEN
    tokenize = {"add_special_tokens": FLAG, "return_token_strs": FLAG}
    question = {"messages": [{"role": "user", "content": "What is a relay race?"}]}
    return {
        "ChatRequest": record(named | _generation() | _CONVERSATION | chat, messages=_MESSAGES)
        | {"examples": [question | {"max_tokens": 32}]},
        "CompletionRequest": record(
            named | _generation() | {"logprobs": _TOP, "echo": FLAG},
            prompt=either(prompt, array(prompt, limits.MAX_PROMPTS, minItems=1)),
        )
        | {"examples": [{"prompt": "A relay race is"}]},
        "SpeechRequest": _speech(model),
        "TokenizeRequest": either(
            record(named | tokenize, prompt=text(maxLength=limits.MAX_TOKENIZED_CHARACTERS)),
            record(named | tokenize | _CONVERSATION, messages=_MESSAGES),
        )
        | {"examples": [{"prompt": "A relay race is"}]},
        "DetokenizeRequest": record(named, tokens=array(COUNT, limits.MAX_DETOKENIZED_TOKENS)),
        **_chat_parts(),
        **_forms(),
    }


def _generation() -> dict[str, Schema]:
    defaults = sampling_params.SamplingParams()
    fields = {name: span("number", *bounds) for name, bounds in sampling_params.NUMBERS.items()}
    fields |= {name: span("integer", *bounds) for name, bounds in sampling_params.INTEGERS.items()}
    fields |= dict.fromkeys(sampling_params.BOOLEANS, FLAG)
    fields = {name: kind | {"default": getattr(defaults, name)} for name, kind in fields.items()}
    most = span("integer", *sampling_params.OPTIONAL_INTEGERS["max_tokens"])
    stop = text(maxLength=limits.MAX_STOP_CHARACTERS)
    return fields | {
        "max_tokens": note(most, "By default 16, or in chat all that fit. 0 needs echo."),
        "max_completion_tokens": note(most, "Another name for max_tokens, which wins."),
        "seed": span("integer", *sampling_params.OPTIONAL_INTEGERS["seed"]),
        "stop": either(stop, array(stop, limits.MAX_STOP_STRINGS)),
        "stop_token_ids": array(COUNT, limits.MAX_STOP_TOKENS),
        "logit_bias": table(
            span("number", -100, 100),
            propertyNames={"pattern": "^[0-9]{1,10}$"},
            maxProperties=limits.MAX_BIASED_TOKENS,
        ),
        "cache_salt": text(maxLength=limits.MAX_SALT_CHARACTERS),
        "response_format": ref("ResponseFormat"),
        "structured_outputs": ref("StructuredOutputs"),
        "stream": FLAG,
        "stream_options": record({"include_usage": FLAG, "continuous_usage_stats": FLAG}),
        "return_token_ids": FLAG,
        "add_special_tokens": note(FLAG, "By default true, or in chat false."),
        "kv_transfer_params": note(
            record({"do_remote_decode": FLAG}), "For a router outside Ekiden."
        ),
    }


def _speech(model: str) -> Schema:
    fields = {
        "model": note(text(examples=[model]), "Or a served voice, or an OpenAI speech model."),
        "voice": _VOICE,
        "response_format": one_of(*FORMATS) | {"default": "mp3"},
        "stream_format": one_of("audio", "sse") | {"default": "audio"},
        "speed": span("number", *limits.SPEEDS) | {"default": 1},
        "seed": span("integer", *sampling_params.OPTIONAL_INTEGERS["seed"]) | {"default": 0},
    }
    request = record(fields, input=text(minLength=1, maxLength=limits.MAX_SPEECH_CHARACTERS))
    return request | {"examples": [{"input": "A relay race is run by a team."}]}


def _chat_parts() -> dict[str, Schema]:
    call = record(_FUNCTION | {"id": text()}, function=record({"arguments": text()}, name=text()))
    message = {
        "content": either(text(), array(record(type=one_of("text"), text=text()))),
        "name": text(),
        "reasoning": text(),
        "reasoning_content": text(),
        "tool_calls": array(call, limits.MAX_CALLS),
        "tool_call_id": text(),
        "audio": note(record({"id": text(), "transcript": text()}), "An earlier spoken answer."),
    }
    function = record(
        {"description": text(), "parameters": ref("JsonSchema"), "strict": FLAG},
        name=text(pattern=f"^{NAME_PATTERN}$"),
    )
    allowed = record(mode=one_of("auto", "required"), tools=array(_NAMED_TOOL, limits.MAX_TOOLS))
    return {
        "Message": note(
            record(message, role=one_of(*ROLES)), "Only the assistant may leave out content."
        ),
        "Tool": record(_FUNCTION, function=function),
        "ToolChoice": either(
            one_of("none", "auto", "required"),
            _NAMED_TOOL,
            record(type=one_of("allowed_tools"), allowed_tools=allowed),
        ),
    }


def _forms() -> dict[str, Schema]:
    return {
        "JsonSchema": note(
            OBJECT,
            f"A JSON schema of at most {limits.MAX_GRAMMAR_CHARACTERS:,} characters, nested at "
            f"most {limits.MAX_SCHEMA_DEPTH} levels deep.",
        ),
        "ResponseFormat": either(
            record(type=one_of("text", "json_object")),
            record(type=one_of("json_schema"), json_schema=record(schema=ref("JsonSchema"))),
        ),
        "StructuredOutputs": either(
            record(json=either(ref("JsonSchema"), text())),
            record(regex=text(maxLength=limits.MAX_GRAMMAR_CHARACTERS)),
            record(choice=array(text(), limits.MAX_OPTIONS, minItems=1)),
            record(json_object={"const": True}),
        ),
    }
