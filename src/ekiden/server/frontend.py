"""A fleet that speaks text: the one path to the engines, for HTTP and Python alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from ekiden.errors import InvalidRequestError
from ekiden.server.fleet import Fleet
from ekiden.server.generation import Generation
from ekiden.server.intake import Intake, Job
from ekiden.server.speech import Speech
from ekiden.server.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Frontend:
    """Use it on the fleet's event loop only."""

    model: str  # the name that clients ask for
    fleet: Fleet
    tokenizer: Tokenizer
    speech: Speech | None = None

    def require_speech(self, param: str | None) -> Speech:
        if self.speech is None:
            raise InvalidRequestError(
                "This server does not speak. Start it with --voice en_US-ljspeech-medium.", param
            )
        return self.speech

    def intake(self) -> Intake:
        fleet = self.fleet
        return Intake(self.tokenizer, fleet.vocab_size, fleet.max_model_len, fleet.cache_tokens)

    def start(self, jobs: Sequence[Job]) -> Generation:
        """Submit all of the jobs, or none."""
        return Generation(self.fleet.submit([job.request for job in jobs]), self.tokenizer, jobs)
