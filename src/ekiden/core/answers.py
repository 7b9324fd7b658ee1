"""Turns drawn tokens into an answer's next output."""

from ekiden.core.sequence import Sequence
from ekiden.protocol.requests import Finish, Generate, Output
from ekiden.protocol.step import SliceResult


def write(sequence: Sequence, goal: Generate, result: SliceResult) -> Output:
    """Append the tokens to the sequence, as far as the first that ends its answer."""
    assert result.token is not None
    position, start, logprobs = sequence.written, len(sequence.tokens), []
    finish: Finish | None = None
    for token, logprob in ((result.token, result.logprob), *result.further):
        sequence.tokens.append(token)
        if logprob is not None:
            logprobs.append(logprob)
        if token in goal.stop_tokens or sequence.written == goal.max_tokens:
            finish = "stop" if token in goal.stop_tokens else "length"
            break
    scores, sequence.scores = sequence.scores, None
    return Output(
        id=sequence.request.id,
        choice=sequence.choice,
        position=position,
        tokens=tuple(sequence.tokens[start:]),
        logprobs=tuple(logprobs),
        finish=finish,
        cached_tokens=sequence.cached or 0,
        prompt_logprobs=tuple(scores or ()),
    )
