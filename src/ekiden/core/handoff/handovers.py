"""The source's side of a move: a stream leaves the steps, so that its KV cache can be leased."""

from ekiden.core.sequence import SequenceState
from ekiden.core.steps import StepsInFlight


class Handovers:
    def __init__(self, in_flight: StepsInFlight) -> None:
        self._in_flight = in_flight
        # The id to answer under, and the last step that was in flight when the router asked.
        self._leaving: dict[SequenceState, tuple[str, int]] = {}

    def __contains__(self, sequence: SequenceState) -> bool:
        return sequence in self._leaving

    def begin(self, sequence: SequenceState, export_id: str) -> None:
        last = max((step.id for step in self._in_flight), default=0)
        self._leaving.setdefault(sequence, (export_id, last))

    def ready(self) -> list[SequenceState]:
        """Those whose blocks no step can write any more."""
        oldest = next(iter(self._in_flight), None) if self._leaving else None
        return [s for s, (_, last) in self._leaving.items() if oldest is None or oldest.id > last]

    def end(self, sequence: SequenceState) -> str | None:
        """The export id that must be answered, if the sequence was leaving."""
        return self._leaving.pop(sequence, (None, 0))[0]
