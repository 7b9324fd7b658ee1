"""A fleet that speaks text: the one path to the engines, for HTTP and Python alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ekiden.errors import InvalidRequestError
from ekiden.frontend.engine_client import EngineClient
from ekiden.frontend.input_processor import InputProcessor, ProcessedRequest
from ekiden.frontend.output_processor import OutputProcessor
from ekiden.frontend.tokenizer import Tokenizer
from ekiden.protocol.requests import Generate
from ekiden.speech.service import Speech
from ekiden.speech.status import StageStatus
from ekiden.structured_output.validation import GrammarValidator


@dataclass(frozen=True, slots=True)
class AsyncLLM:
    """Use it on the fleet's event loop only."""

    model: str  # the name that clients ask for
    _vetter: GrammarValidator = field(default_factory=GrammarValidator, init=False)
    engine_client: EngineClient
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

    def intake(self) -> InputProcessor:
        engine_client = self.engine_client
        return InputProcessor(
            self.tokenizer,
            engine_client.vocab_size,
            engine_client.max_model_len,
            engine_client.cache_tokens,
        )

    async def vet(self, job: ProcessedRequest, param: str) -> None:
        """Refuse a job whose grammar does not compile. Do this before `start`."""
        goal = job.request.goal
        if isinstance(goal, Generate) and goal.grammar is not None:
            await self._vetter.check(goal.grammar, self.engine_client.vocab_size, param)

    def start(self, jobs: Sequence[ProcessedRequest]) -> OutputProcessor:
        """Submit all of the jobs, or none."""
        return OutputProcessor(
            self.engine_client.submit([job.request for job in jobs]), self.tokenizer, jobs
        )
