"""The schemas of replies."""

import msgspec

from ekiden.api.openapi.shapes import (
    COUNT,
    FLAG,
    NUMBER,
    OBJECT,
    Schema,
    array,
    either,
    note,
    nullable,
    one_of,
    record,
    ref,
    table,
    text,
)
from ekiden.protocol.status import EngineStatus, WorkerStatus
from ekiden.speech.status import StageStatus

_IDS = array(COUNT)
_BASE64 = text(contentEncoding="base64")


def schemas() -> dict[str, Schema]:
    error = record(message=text(), type=text(), param=nullable(text()), code=nullable(text()))
    return {
        **_chat(),
        **_completion(),
        **_status(),
        "Usage": record(
            prompt_tokens=COUNT,
            completion_tokens=COUNT,
            total_tokens=COUNT,
            prompt_tokens_details=record(cached_tokens=COUNT),
        ),
        "SpeechEvent": either(
            record(type=one_of("speech.audio.delta"), audio=_BASE64),
            record(
                type=one_of("speech.audio.done"),
                usage=record(input_tokens=COUNT, output_tokens=COUNT, total_tokens=COUNT),
            ),
        ),
        "TokenizeReply": record(
            count=COUNT, max_model_len=COUNT, tokens=_IDS, token_strs=nullable(array(text()))
        ),
        "DetokenizeReply": record(prompt=text()),
        "Model": record(
            id=text(), object=one_of("model"), created=COUNT, owned_by=text(), max_model_len=COUNT
        ),
        "Models": record(object=one_of("list"), data=array(ref("Model"))),
        "Error": record(error=error),
    }


def _answers(kind: str, choice: Schema, streamed: bool) -> Schema:
    head = {"id": text(), "object": one_of(kind), "created": COUNT, "model": text()}
    exported = record(
        do_remote_prefill=FLAG, do_remote_decode=FLAG, tickets=array(nullable(OBJECT))
    )
    optional = {"prompt_token_ids": _IDS, "kv_transfer_params": exported}
    if streamed:
        return record(optional | {"usage": nullable(ref("Usage"))}, **head, choices=array(choice))
    return record(optional, **head, choices=array(choice), usage=ref("Usage"))


def _choice(**content: Schema) -> Schema:
    optional = {
        "stop_reason": note(nullable(either(text(), COUNT)), "The stop string or token matched."),
        "token_ids": _IDS,
        "prompt_token_ids": _IDS,
    }
    finish = nullable(one_of("stop", "length", "tool_calls"))
    return record(optional, index=COUNT, **content, finish_reason=finish)


def _chat() -> dict[str, Schema]:
    entry = {"token": text(), "logprob": NUMBER, "bytes": _IDS}
    scores = nullable(record(content=array(record(**entry, top_logprobs=array(record(**entry))))))
    named, role = {"id": text(), "type": one_of("function")}, one_of("assistant")
    call = record(**named, function=record(name=text(), arguments=text()))
    part = record(named, index=COUNT, function=record({"name": text()}, arguments=text()))
    shared = {"content": nullable(text()), "reasoning": text(), "reasoning_content": text()}
    audio = {"id": text(), "data": _BASE64, "transcript": text(), "expires_at": COUNT}
    message = record(shared | {"tool_calls": array(call), "audio": record(**audio)}, role=role)
    delta = record(shared | {"tool_calls": array(part), "audio": record(audio), "role": role})
    return {
        "ChatReply": _answers("chat.completion", _choice(message=message, logprobs=scores), False),
        "ChatChunk": _answers("chat.completion.chunk", _choice(delta=delta, logprobs=scores), True),
    }


def _completion() -> dict[str, Schema]:
    scores = record(
        tokens=array(text()),
        token_logprobs=array(nullable(NUMBER)),
        top_logprobs=array(nullable(table(NUMBER))),
        text_offset=_IDS,
    )
    choice = _choice(text=text(), logprobs=nullable(scores))
    return {
        "CompletionReply": _answers("text_completion", choice, False),
        "CompletionChunk": _answers("text_completion", choice, True),
    }


def _status() -> dict[str, Schema]:
    """A worker's own fields and its engine's come as one object, without the wire's tag."""
    _, parts = msgspec.json.schema_components(
        [WorkerStatus, StageStatus], ref_template=ref("{name}")["$ref"]
    )
    fields: dict[str, Schema] = {}
    for kind in (WorkerStatus, EngineStatus):
        fields |= parts.pop(kind.__name__)["properties"]
    del fields["engine"], fields["type"]
    status = record(model=text(), workers=array(record(**fields)), stages=array(ref("StageStatus")))
    return {**parts, "Status": status}
