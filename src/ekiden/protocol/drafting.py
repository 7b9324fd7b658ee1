"""How the core and an executor share the work of drafting with a model.

The core grants a stream rows and blocks. The executor's `Drafter` fills as many as it likes, or
none, and `StepDone.drafted` says how many.
"""

from collections.abc import Mapping
from typing import Protocol

from msgspec import Struct

from ekiden.protocol.forward_batch import SequenceChunk
from ekiden.protocol.requests import Tokens


class DraftGrant(Struct, frozen=True):
    """Room for a draft after a stream's last token. It would replace the chunk's n-gram draft."""

    max_draft_tokens: int
    max_tokens: int  # of the whole answer
    step_seconds: float  # how long the step may take, with the drafting


class Drafter(Protocol):
    """The keys are sequence ids. Every `propose` is followed by one `verified`."""

    def propose(
        self, chunks: Mapping[int, SequenceChunk], grants: Mapping[int, DraftGrant]
    ) -> Mapping[int, Tokens]:
        """Draft for any of the sequences that have a grant. `chunks` is the whole step."""

    def verified(self, sampled: Mapping[int, Tokens]) -> None: ...

    def release(self, sequence: int, num_output_tokens: int) -> None: ...
