"""`/v1/audio/speech`: a given text, spoken."""

import base64
import logging
from contextlib import closing

from msgspec.structs import asdict
from starlette.types import Send

from ekiden.api.streaming import Cancellable, check_model, server_event
from ekiden.errors import EkidenError, InvalidRequestError
from ekiden.frontend.fields import checks, limits
from ekiden.frontend.fields.checks import Fields
from ekiden.sampling_params import SamplingParams
from ekiden.speech.messages import Style
from ekiden.speech.service import Recording, Speech, Voicing, read_format, read_seed

# Clients often leave these as they are. There is only one speech model to mean.
_OPENAI_MODELS = ("tts-1", "tts-1-hd", "gpt-4o-mini-tts")

log = logging.getLogger(__name__)


class SpeechExchange(Cancellable):
    async def _answer(self, send: Send) -> None:
        frontend, fields = self._frontend, await self._parse()
        speech = frontend.require_speech(None)
        if fields.get("model") not in (None, *_OPENAI_MODELS, *speech.stage.voices):
            check_model(fields["model"], frontend)
        text, voicing = _read_input(fields), _read_voicing(fields, speech)
        if (manner := fields.get("stream_format", "audio")) not in ("audio", "sse"):
            raise checks.wrong("stream_format", manner, "audio or sse")
        deliver = self._send_events if manner == "sse" else self._send_audio
        if (codec := speech.stage.pipeline.codec) is None:
            async with speech.say(text, voicing) as recording:
                await deliver(send, recording, voicing)
            tokens = (len(frontend.tokenizer.encode(text, False)), 0)
        else:
            params = SamplingParams(seed=voicing.style.seed, **asdict(codec.sampling))
            try:
                job = frontend.intake().prepare(codec.prompt_for(text, voicing.style.voice), params)
            except InvalidRequestError as error:
                raise InvalidRequestError(str(error), "input") from None
            speech.check_room(voicing)
            with closing(frontend.start([job])) as generation:
                async with speech.follow(generation, voicing) as recording:
                    await deliver(send, recording, voicing)
            tokens = (len(job.request.prompt), generation.completion_tokens)
        if manner == "sse":
            usage = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
            done = {"type": "speech.audio.done", "usage": usage | {"total_tokens": sum(tokens)}}
            await self._write(send, server_event(done), last=True)

    async def _send_events(self, send: Send, recording: Recording, voicing: Voicing) -> None:
        while not recording.finished:
            if data := await recording.read():
                delta = {"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()}
                await self._write(send, server_event(delta), last=False)

    async def _send_audio(self, send: Send, recording: Recording, voicing: Voicing) -> None:
        data = await recording.read()  # before the headers, so that an early failure has a status
        kind = voicing.format.media_type.encode()
        headers = [(b"content-type", kind), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while not recording.finished:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            try:
                data = await recording.read()
            except EkidenError as error:
                # Audio has no place for an error. A body left unfinished is how the client knows.
                log.warning("Speech was cut short: %s", error)
                return
        await send({"type": "http.response.body", "body": data})


def _read_input(fields: Fields) -> str:
    if "input" not in fields:
        raise InvalidRequestError("input is required.", "input")
    text = checks.string("input", fields["input"])
    if not text.strip():
        raise InvalidRequestError("input is empty. Send some text to speak.", "input")
    if len(text) > limits.MAX_SPEECH_CHARACTERS:
        raise InvalidRequestError(
            f"input has {len(text):,} characters, but the limit is "
            f"{limits.MAX_SPEECH_CHARACTERS:,}. Split it.",
            "input",
        )
    return text


def _read_voicing(fields: Fields, speech: Speech) -> Voicing:
    if fields.get("instructions", "") != "":
        raise InvalidRequestError("instructions is not supported. Leave it out.", "instructions")
    speed = checks.number("speed", fields.get("speed", 1), *limits.SPEEDS)
    if speed != 1 and speech.stage.pipeline.codec is not None:
        raise checks.wrong("speed", speed, "1 for a model that writes codec tokens")
    style = Style(speech.read_voice("voice", fields.get("voice")), read_seed(fields), speed)
    return Voicing(style, read_format("response_format", fields.get("response_format", "mp3")))
