"""The surface of a running server: routes, request and reply fields, metrics and bench JSON.

Each function yields one line for each thing that a user may rely on.
"""

import json
import os
import shutil
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility import checkpoints
from tests.support.servers import EKIDEN, Server, wait_for

COMPLETIONS, CHAT, SPEECH = "/v1/completions", "/v1/chat/completions", "/v1/audio/speech"
API_KEY = "sk-compatibility"
MODEL = "tiny"

# Fields whose values programs compare with constants.
ENUMERATED = {
    *("object", "owned_by", "finish_reason", "role", "type", "param", "code", "status"),
    *("version", "kind", "outcome", "route", "figure", "unit", "workload"),
}
WRONG = [[{"no field": "takes this"}]]

_LETTER, _BRACE, _BLANKS, _THINK = 64, 92, range(188, 221), 257  # token ids
_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object"}, "strict": False}
_MESSAGES = {"messages": [{"role": "user", "content": "Hello"}]}
_TEMPLATE_FIELDS = {
    "add_generation_prompt": True,
    "add_special_tokens": False,
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "tools": [{"type": "function", "function": _TOOL}],
}
_SHARED_FIELDS = {
    "add_special_tokens": True,
    "cache_salt": "salt",
    "frequency_penalty": 0.5,
    "ignore_eos": True,
    "include_stop_str_in_output": True,
    "kv_transfer_params": {},
    "logit_bias": {"5": 1},
    "max_completion_tokens": 2,
    "max_tokens": 2,
    "min_p": 0.1,
    "min_tokens": 1,
    "model": MODEL,
    "n": 2,
    "presence_penalty": 0.5,
    "repetition_penalty": 1.5,
    "response_format": {"type": "text"},
    "return_token_ids": True,
    "seed": 1,
    "skip_special_tokens": False,
    "stop": ["x"],
    "stop_token_ids": [5],
    "stream": True,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "structured_outputs": {"regex": "a+"},
    "temperature": 0.5,
    "top_k": 5,
    "top_p": 0.5,
}
_CHAT_FIELDS = {
    "logprobs": True,
    "parallel_tool_calls": False,
    "reasoning_effort": "none",
    "tool_choice": "none",
    "top_logprobs": 1,
}
# A route, the least that it needs, and a valid value for each other field.
_REQUESTS = [
    (COMPLETIONS, {"prompt": "a", "max_tokens": 1}, _SHARED_FIELDS | {"echo": True, "logprobs": 1}),
    (
        CHAT,
        _MESSAGES | {"max_tokens": 1, "logprobs": True},
        _SHARED_FIELDS | _TEMPLATE_FIELDS | _CHAT_FIELDS,
    ),
    ("/tokenize", {"prompt": "a"}, {"model": MODEL, "return_token_strs": True}),
    ("/tokenize", _MESSAGES, _TEMPLATE_FIELDS),
    ("/detokenize", {"tokens": [1]}, {"model": MODEL}),
]


def serve(folder, *flags):
    flags += ("--served-model-name", MODEL, "--kv-cache-memory-bytes", "4M")
    return Server(*flags, model=checkpoints.build("llama", folder / "model"), api_key=API_KEY)


def serve_split(folder):
    return serve(folder, "--prefill", 1, "--decode", 1, "--min-remote-prefill-tokens", 0)


def serve_speech(folder):
    import transformers

    sizes = {"encoder_hidden_size": 2, "decoder_hidden_size": 32, "codebook_size": 128}
    config = transformers.DacConfig(downsampling_ratios=[2, 4, 5, 8], sampling_rate=24_000, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "codec")
    pipeline = shutil.copy(checkpoints.DATA / "pipeline-v1.toml", folder)
    return serve(folder, "--pipeline", pipeline, "--worker-timeout-seconds", 30)


def routes(server):
    posts = (COMPLETIONS, CHAT, SPEECH, "/tokenize", "/detokenize")
    gets = ("/", "/activity", "/docs", "/health", "/metrics", "/openapi.json", "/status")
    for method, path in (
        *(("POST", path) for path in posts),
        *(("GET", path) for path in (*gets, "/v1/models", f"/v1/models/{MODEL}")),
        ("HEAD", "/"),
        ("HEAD", "/health"),
    ):
        response = server.http.request(method, path, json={} if method == "POST" else None)
        yield f"{method} {path}: {_status(response)}"
        response = server.http.request(method, path, headers={"Authorization": "Bearer wrong"})
        yield f"{method} {path} without EKIDEN_API_KEY: {_status(response)}"
    for path, operations in server.http.get("/openapi.json").json()["paths"].items():
        yield from (f"OpenAPI describes {method.upper()} {path}" for method in operations)


def request_fields(server, requests=_REQUESTS):
    """Unknown fields are ignored, so it takes the refusal of a wrong value to show one is read."""
    for path, least, fields in requests:
        for name, value in (least | fields).items():
            body = least | {"stream": name == "stream_options"}
            if server.http.post(path, json=body | {name: value}).is_success:
                yield f"{path} takes {name}: {json.dumps(value)}"
            response = server.http.post(path, json=body | {name: WRONG})
            if response.is_error:
                param = response.json()["error"]["param"]
                yield f"{path} refuses a wrong {name}: {response.status_code}, param {param}"


def reply_fields(server):
    letters = {"max_tokens": 3, "temperature": 0, "logit_bias": {_LETTER: 100}}
    completion = {"prompt": "a" * 40, "return_token_ids": True, "logprobs": 1} | letters
    chat = _MESSAGES | letters | {"return_token_ids": True, "logprobs": True, "top_logprobs": 1}
    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    call = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    call |= {"temperature": 0, "max_tokens": 200, "logit_bias": {checkpoints.END: 100, _BRACE: 50}}
    call["logit_bias"] |= dict.fromkeys([*_BLANKS, _THINK], -100)  # each could go on for ever
    for path, bodies in (
        (COMPLETIONS, [completion, completion | {"echo": True, "stop": "aa"}]),
        (CHAT, [chat, chat | {"stop_token_ids": [_LETTER]}, _MESSAGES | call]),
        (CHAT, [chat | {"chat_template_kwargs": {"think": True}}]),
    ):
        for body in bodies:
            yield from _whole_and_streamed(server, path, body)

    export = {"prompt": "b" * 40, "kv_transfer_params": {"do_remote_decode": True}}
    exported = server.http.post(COMPLETIONS, json=export)
    yield from _reply("export", exported)
    server.complete(export["prompt"], kv_transfer_params=exported.json()["kv_transfer_params"])

    tokenize = {"prompt": "a", "return_token_strs": True}
    yield from _reply("/tokenize", server.http.post("/tokenize", json=tokenize))
    yield from _reply("/detokenize", server.http.post("/detokenize", json={"tokens": [1]}))

    def uptime():
        return server.http.get("/activity").json()["uptime_seconds"]

    wait_for(lambda since=uptime(): uptime() > since, "the history to include those requests")  # noqa: B008
    for path in ("/health", "/v1/models", f"/v1/models/{MODEL}", "/status", "/activity"):
        yield from _reply(path, server.http.get(path))


def errors(server):
    post = server.http.post
    for cause, response in {
        "malformed JSON": post(COMPLETIONS, content="{"),
        "out of range": post(COMPLETIONS, json={"prompt": "a", "top_p": 7}),
        "too long": post(COMPLETIONS, json={"prompt": "a" * 5000}),
        "unknown model": post(COMPLETIONS, json={"prompt": "a", "model": "other"}),
        "wrong key": post(COMPLETIONS, headers={"Authorization": "Bearer wrong"}),
        "unknown route": server.http.get("/nowhere"),
        "wrong method": server.http.get(COMPLETIONS),
    }.items():
        yield from _reply(cause, response)


def metrics(server):
    server.complete("c" * 40)  # a labelled counter has no sample until it has counted
    server.wait_idle()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        yield f"{family.name} is a {family.type}"
        for sample in family.samples:
            yield f"{sample.name}{{{','.join(sorted(sample.labels))}}}"
            for label in sample.labels.keys() - {"model_name", "num_gpu_blocks"}:
                yield f"{sample.name}{{{label}={sample.labels[label]}}}"


def bench_json(server):
    command = [*EKIDEN, "bench", "--json", "--url", server.url, "--url", server.url, "--turns", "1"]
    command += ["--vocab-size", "256", "--workload", "decode", "--num-prompts", "2"]
    command += ["--input-len", "8", "--output-len", "4", "--goodput", "ttft:1000"]
    report = subprocess.check_output(command, env=os.environ | {"EKIDEN_API_KEY": API_KEY})
    yield from _shape("", json.loads(report))


def speech(server):
    fields = {"model": "tts-1", "voice": "alloy", "response_format": "wav", "seed": 1, "speed": 1}
    requests = [
        (SPEECH, {"input": "Hello"}, fields | {"stream_format": "sse"}),
        (CHAT, _MESSAGES | {"modalities": ["text", "audio"]}, {"audio": {"format": "mp3"}}),
    ]
    yield from request_fields(server, requests)
    for name in ("mp3", "opus", "aac", "flac", "wav", "pcm", "pcm16"):
        response = server.http.post(SPEECH, json={"input": "Hello", "response_format": name})
        yield f"{SPEECH} as {name}: {_status(response)}"
    events = server.http.post(SPEECH, json={"input": "Hello", "stream_format": "sse"})
    yield from _reply(SPEECH, events)
    spoken = _MESSAGES | {"modalities": ["text", "audio"], "max_tokens": 8, "temperature": 0}
    yield from _whole_and_streamed(server, CHAT, spoken | {"logit_bias": {_LETTER: 100}})
    yield from _shape("/status stages", server.status()["stages"])
    yield from (line for line in metrics(server) if line.startswith("ekiden_stage_"))


def _whole_and_streamed(server, path, body):
    yield from _reply(path, server.http.post(path, json=body))
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
    yield from _reply(f"{path} streamed", server.http.post(path, json=streamed))


def _status(response):
    return f"{response.status_code} {response.headers['Content-Type'].partition(';')[0]}"


def _reply(name, response):
    yield f"{name}: {_status(response)}"
    if "event-stream" not in _status(response):
        yield from _shape(f"{name} ", response.json())
        return
    for line in response.text.splitlines():
        if line == "data: [DONE]":
            yield f"{name} [DONE]"
        elif line.startswith("data: "):
            yield from _shape(f"{name} ", json.loads(line.removeprefix("data: ")))


def _shape(path, value):
    """Every path in a JSON value, with its type. Whether one is null may depend on timing."""
    if isinstance(value, dict):
        for key, item in value.items():
            keyed_by_token = path.endswith("logprobs.top_logprobs[]")
            inner = f"{path}.{'*' if keyed_by_token else key}"
            yield inner
            yield from _shape(inner, item)
    elif isinstance(value, list):
        for item in value:
            yield from _shape(f"{path}[]", item)
    elif value is not None and path.rpartition(".")[2] in ENUMERATED:
        yield f"{path} = {json.dumps(value)}"
    elif value is not None:
        yield f"{path} is {({str: 'text', bool: 'a flag'}).get(type(value), 'a number')}"
