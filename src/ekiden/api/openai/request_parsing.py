"""Reads the fields of OpenAI's two generation requests."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ekiden.errors import InvalidRequestError
from ekiden.frontend.chat_template import Conversation
from ekiden.frontend.fields import checks, limits, structured
from ekiden.frontend.fields.checks import Fields
from ekiden.frontend.fields.tools import read_tools
from ekiden.frontend.input_processor import InputProcessor, ProcessedRequest
from ekiden.protocol.requests import Generate
from ekiden.sampling_params import SamplingParams

_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]

# Fields of OpenAI and vLLM that we cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "priority": (0,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_effort": ("none",),
    "return_tokens_as_token_ids": (False,),
    "store": (False,),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


@dataclass(frozen=True, slots=True)
class Order:
    """What a client asked for: the jobs to run, and how to present their answers."""

    jobs: Sequence[ProcessedRequest]
    echo: bool
    return_token_ids: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    grammar_field: str  # the one to blame if the grammar does not compile


def read_completion(fields: Fields, intake: InputProcessor) -> Order:
    _refuse_unsupported(fields)
    if read_tools(fields):
        raise InvalidRequestError("tools work only on /v1/chat/completions.", "tools")
    echo = read_flag(fields, "echo")
    top = None if fields.get("logprobs") is False else fields.get("logprobs")
    prompts, special = _read_prompts(fields), read_flag(fields, "add_special_tokens", True)
    with _output_limit(fields, default=16) as max_tokens:
        params = _read_params(
            fields, max_tokens=max_tokens, logprobs=top, prompt_logprobs=top if echo else None
        )
        if params.max_tokens == 0 and not echo:
            raise checks.wrong("max_tokens", 0, "at least 1 unless echo is true")
        if len(prompts) * params.n > limits.MAX_CHOICES:
            raise InvalidRequestError(
                f"{len(prompts)} prompts with n={params.n} make more than {limits.MAX_CHOICES:,} "
                "answers. Split the request.",
                "n",
            )
        jobs = [intake.prepare(prompt, params, special) for prompt in prompts]
        jobs = [_bound_logprobs(fields, job, len(jobs)) for job in jobs]
    echoed = sum(len(job.request.prompt) for job in jobs) * params.n * ((params.logprobs or 0) + 1)
    if echo and echoed > limits.MAX_ECHOED_ENTRIES:
        raise InvalidRequestError(
            f"The echo would hold {echoed:,} tokens and alternatives, but the limit is "
            f"{limits.MAX_ECHOED_ENTRIES:,}. Split the request, or lower n or logprobs.",
            "echo",
        )
    return _order(fields, jobs, echo)


def read_chat(fields: Fields, intake: InputProcessor) -> Order:
    _refuse_unsupported(fields)
    if read_flag(fields, "echo"):
        raise InvalidRequestError("echo works only on /v1/completions.", "echo")
    conversation = read_conversation(fields)
    with _output_limit(fields, default=None) as max_tokens:
        params = _read_params(fields, max_tokens=max_tokens, logprobs=_read_top_logprobs(fields))
        if params.max_tokens == 0:
            raise checks.wrong("max_tokens", 0, "at least 1")
        job = intake.prepare(conversation, params, read_flag(fields, "add_special_tokens"))
        job = _bound_logprobs(fields, job, prompts=1)
    return _order(fields, [job], echo=False)


def read_conversation(fields: Fields) -> Conversation:
    if "messages" not in fields:
        raise InvalidRequestError("messages is required.", "messages")
    variables = checks.mapping("chat_template_kwargs", fields.get("chat_template_kwargs", {}))
    if fields.get("reasoning_effort") == "none":
        variables.setdefault("enable_thinking", False)
    return Conversation(
        fields["messages"],
        read_flag(fields, "add_generation_prompt", True),
        read_flag(fields, "continue_final_message"),
        variables,
        read_tools(fields),
        split=True,
    )


@contextmanager
def _output_limit(fields: Fields, default: int | None) -> Iterator[object]:
    """The limit has two names. Errors within the block use the one that the client did."""
    name = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
    try:
        yield fields.get(name, default)
    except InvalidRequestError as error:
        if error.param != "max_tokens":
            raise
        raise InvalidRequestError(str(error).replace("max_tokens", name), name) from None


def _bound_logprobs(fields: Fields, job: ProcessedRequest, prompts: int) -> ProcessedRequest:
    """A reply that is not streamed is held whole. With no max_tokens, it gets as many as fit."""
    params, goal = job.params, job.request.goal
    if params.logprobs is None or read_flag(fields, "stream") or not isinstance(goal, Generate):
        return job
    most = limits.MAX_UNSTREAMED_LOGPROBS // (prompts * params.n * (params.logprobs + 1))
    if (params.max_tokens or params.min_tokens) > most:
        raise InvalidRequestError(
            f"The reply could hold over {limits.MAX_UNSTREAMED_LOGPROBS:,} log probabilities. "
            f"Stream it, or lower max_tokens to {most:,}.",
            "max_tokens",
        )
    goal = replace(goal, max_tokens=min(goal.max_tokens, most))
    return dataclasses.replace(job, request=replace(job.request, goal=goal))


def _order(fields: Fields, jobs: Sequence[ProcessedRequest], echo: bool) -> Order:
    options = checks.mapping("stream_options", fields.get("stream_options", {}))
    usage, continuous = (
        checks.boolean(f"stream_options.{name}", options.get(name, False))
        for name in ("include_usage", "continuous_usage_stats")
    )
    token_ids, stream = read_flag(fields, "return_token_ids"), read_flag(fields, "stream")
    job, blamed = jobs[0], "tools"
    if job.params.structured_outputs and not (job.shape.tools and job.shape.tools.required):
        blamed = structured.FIELD if fields.get(structured.FIELD) else "response_format"
    return Order(jobs, echo, token_ids, stream, usage, continuous, blamed)


def read_flag(fields: Fields, name: str, default: bool = False) -> bool:
    return checks.boolean(name, fields.get(name, default))


def _refuse_unsupported(fields: Fields) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise InvalidRequestError(
                f"{name}={checks.quote(fields[name])} is not supported. Leave it out.", name
            )


def _read_params(fields: Fields, **overrides: Any) -> SamplingParams:
    given = {name: fields[name] for name in _SAMPLING_FIELDS if name in fields}
    if form := structured.read_response_format(fields.get("response_format", {"type": "text"})):
        if given.get(structured.FIELD):
            message = f"Send response_format or {structured.FIELD}, not both."
            raise InvalidRequestError(message, "response_format")
        given[structured.FIELD] = form
    return SamplingParams(**given | overrides)


def _read_prompts(fields: Fields) -> list[object]:
    if "prompt" not in fields:
        raise InvalidRequestError("prompt is required.", "prompt")
    prompt = fields["prompt"]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return checks.array("prompt", prompt, limits.MAX_PROMPTS)
    return [prompt]


def _read_top_logprobs(fields: Fields) -> int | None:
    top = checks.integer("top_logprobs", fields.get("top_logprobs", 0), 0, limits.MAX_LOGPROBS)
    if read_flag(fields, "logprobs"):
        return top
    if top:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None
