"""The OpenAPI description. Requests are read by hand, so tests hold the two together."""

import ekiden
from ekiden.api.openapi import requests, responses
from ekiden.api.openapi.shapes import Schema, record, ref, text
from ekiden.speech.encoding import FORMATS

_ERRORS = {
    "400": "A field is malformed, out of range or not supported.",
    "401": "The API key is missing or wrong.",
    "404": "The model is not served here.",
    "408": "The body came too slowly.",
    "413": "The body is too large.",
    "429": "The queue is full, or a listener cannot be fed in real time.",
    "503": "The server is starting or stopping, or no worker can serve.",
}


def describe(model: str) -> Schema:
    show_model = _get("Describe the served model", _json(ref("Model")), "404")
    name = {"name": "name", "in": "path", "required": True, "schema": text(examples=[model])}
    show_model["get"]["parameters"] = [name]
    health = _get("Say whether some worker can serve", _json(record(status={"const": "ok"})))
    health["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Ekiden",
            "version": ekiden.__version__,
            "description": "OpenAI's API with vLLM's extensions. Unknown fields are ignored, and "
            "null is the same as leaving a field out.",
        },
        "security": [{}, {"apiKey": []}],
        "paths": {
            "/v1/chat/completions": _generate("Answer a conversation", "Chat"),
            "/v1/completions": _generate("Continue one prompt or several", "Completion"),
            "/v1/audio/speech": _speak(),
            "/tokenize": _post("Turn a prompt or a conversation into token ids", "Tokenize"),
            "/detokenize": _post("Turn token ids into text", "Detokenize"),
            "/v1/models": _get("List the served model", _json(ref("Models"))),
            "/v1/models/{name}": show_model,
            "/health": health,
            "/status": _get("Describe each worker and stage", _json(ref("Status"))),
            "/metrics": _get("Report metrics for Prometheus", {"text/plain": {"schema": text()}}),
        },
        "components": {
            "schemas": requests.schemas(model) | responses.schemas(),
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _operation(summary: str, content: Schema, *statuses: str) -> Schema:
    errors = {
        status: {"description": _ERRORS[status], "content": _json(ref("Error"))}
        for status in sorted({"401", "503", *statuses})
    }
    success = {"200": {"description": "Success.", "content": content}}
    return {"summary": summary, "responses": success | errors}


def _get(summary: str, content: Schema, *statuses: str) -> Schema:
    return {"get": _operation(summary, content, *statuses)}


def _post(summary: str, name: str, content: Schema | None = None) -> Schema:
    operation = _operation(summary, content or _json(ref(f"{name}Reply")), *_ERRORS)
    operation["requestBody"] = {"required": True, "content": _json(ref(f"{name}Request"))}
    return {"post": operation}


def _speak() -> Schema:
    content = {form.media_type: {"schema": text(format="binary")} for form in FORMATS.values()}
    data = text(description="A SpeechEvent as JSON, or an Error and then [DONE] if it fails.")
    content["text/event-stream"] = {"schema": record(data=data)}
    return _post("Speak a text, on a server with --voice or --pipeline", "Speech", content)


def _generate(summary: str, name: str) -> Schema:
    path = _post(summary, name)
    data = text(
        description=f"A {name}Chunk as JSON, or an Error if the request fails. The last is [DONE]."
    )
    path["post"]["responses"]["200"]["content"]["text/event-stream"] = {"schema": record(data=data)}
    return path
