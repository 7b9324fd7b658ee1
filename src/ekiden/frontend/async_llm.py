"""A fleet that speaks text: the one path to the engines, for HTTP and Python alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ekiden.errors import InvalidRequestError
from ekiden.frontend.engine_client import Fleet
from ekiden.frontend.input_processor import Intake, Job
from ekiden.frontend.output_processor import Generation
from ekiden.frontend.tokenizer import Tokenizer
from ekiden.protocol.requests import Generate
from ekiden.speech.service import Speech
from ekiden.speech.status import StageStatus
from ekiden.structured_output.validation import Vetter


@dataclass(frozen=True, slots=True)
class Frontend:
    """Use it on the fleet's event loop only."""

    model: str  # the name that clients ask for
    _vetter: Vetter = field(default_factory=Vetter, init=False)
    fleet: Fleet
    tokenizer: Tokenizer
    speech: Speech | None = None

    def require_speech(self, param: str | None) -> Speech:
        if self.speech is None:
            raise InvalidRequestError(
                "This server does not speak. Start it with --voice en_US-ljspeech-medium.", param
            )
        return self.speech

    def stages(self) -> list[StageStatus]:
        return [self.speech.stage.status()] if self.speech else []

    def intake(self) -> Intake:
        fleet = self.fleet
        return Intake(self.tokenizer, fleet.vocab_size, fleet.max_model_len, fleet.cache_tokens)

    async def vet(self, job: Job, param: str) -> None:
        """Refuse a job whose grammar does not compile. Do this before `start`."""
        goal = job.request.goal
        if isinstance(goal, Generate) and goal.grammar is not None:
            await self._vetter.check(goal.grammar, self.fleet.vocab_size, param)

    def start(self, jobs: Sequence[Job]) -> Generation:
        """Submit all of the jobs, or none."""
        return Generation(self.fleet.submit([job.request for job in jobs]), self.tokenizer, jobs)
