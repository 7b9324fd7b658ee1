"""Turns drawn tokens into an answer's next output."""

from ekiden.core.sequence import SequenceState
from ekiden.protocol.forward_batch import SequenceOutput
from ekiden.protocol.requests import Finish, Generate, Output


def append_tokens(sequence: SequenceState, goal: Generate, result: SequenceOutput) -> Output:
    """Append the tokens to the sequence, as far as the first that ends its answer."""
    position, start = sequence.num_output_tokens, len(sequence.tokens)
    finish: Finish | None = None
    for token in result.tokens:
        sequence.tokens.append(token)
        if token in goal.stop_tokens or sequence.num_output_tokens == goal.max_tokens:
            finish = "stop" if token in goal.stop_tokens else "length"
            break
    scores, sequence.scores = sequence.scores, None
    return Output(
        id=sequence.request.id,
        choice=sequence.choice,
        position=position,
        tokens=tuple(sequence.tokens[start:]),
        logprobs=result.logprobs[: len(sequence.tokens) - start],
        finish=finish,
        cached_tokens=sequence.cached or 0,
        prompt_logprobs=tuple(scores or ()),
    )
