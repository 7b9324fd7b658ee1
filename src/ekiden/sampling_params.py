"""How to answer a prompt. HTTP requests and the `LLM` class both come down to this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ekiden.frontend.fields import checks, limits
from ekiden.frontend.fields.structured import StructuredOutputsParams, read_structured

_INT32_MAX = 2**31 - 1

# Field: (least, greatest).
NUMBERS = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
INTEGERS = {"n": (1, limits.MAX_N), "top_k": (-1, _INT32_MAX), "min_tokens": (0, _INT32_MAX)}
OPTIONAL_INTEGERS = {
    "seed": (-(2**63), 2**63 - 1),
    "max_tokens": (0, _INT32_MAX),
    "logprobs": (0, limits.MAX_LOGPROBS),
    "prompt_logprobs": (0, limits.MAX_LOGPROBS),
}
BOOLEANS = ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output")


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Sampling and stopping rules, under vLLM's names. docs/api.md describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    max_tokens: int | None = 16  # None: as many as fit
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for name, bounds in NUMBERS.items():
            setattr(self, name, checks.number(name, getattr(self, name), *bounds))
        for name, span in (INTEGERS | OPTIONAL_INTEGERS).items():
            if name in INTEGERS or getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), *span))
        for name in BOOLEANS:
            checks.boolean(name, getattr(self, name))
        checks.string("cache_salt", self.cache_salt, limits.MAX_SALT_CHARACTERS)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.wrong(
                "min_tokens", self.min_tokens, f"at most max_tokens ({self.max_tokens:,})"
            )
        if self.structured_outputs is not None:
            self.structured_outputs = read_structured(self.structured_outputs)
        if self.stop is not None:
            self.stop = _stop_strings(self.stop)
        if self.stop_token_ids is not None:
            ids = checks.array("stop_token_ids", self.stop_token_ids, limits.MAX_STOP_TOKENS)
            self.stop_token_ids = [_token_id("stop_token_ids", token) for token in ids]
        if self.logit_bias is not None:
            biases = checks.mapping("logit_bias", self.logit_bias, limits.MAX_BIASED_TOKENS)
            self.logit_bias = {
                _token_id("logit_bias", token): checks.number("logit_bias", bias, -100, 100)
                for token, bias in biases.items()
            }


def _stop_strings(value: object) -> list[str]:
    listed = [value] if isinstance(value, str) else value
    stops = checks.array("stop", listed, limits.MAX_STOP_STRINGS)
    # Clients send "" to mean none, and it would match before the first character.
    return [stop for stop in stops if checks.string("stop", stop, limits.MAX_STOP_CHARACTERS)]


def _token_id(param: str, value: object) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) <= 10:  # a JSON object's key
        value = int(value)
    return checks.integer(param, value, 0, _INT32_MAX)
