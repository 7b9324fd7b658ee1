"""Chat with `modalities: ["text", "audio"]`. Any other chat passes straight through."""

import asyncio
import base64
import uuid
from dataclasses import replace

from starlette.types import Send

from ekiden.api.openai.replies import Json, Reply
from ekiden.api.openai.request_parsing import Order
from ekiden.api.streaming import DONE, Exchange, server_event
from ekiden.errors import InvalidRequestError
from ekiden.frontend.fields import checks, limits
from ekiden.frontend.fields.checks import Fields
from ekiden.frontend.output_processor import Delta, OutputProcessor
from ekiden.speech.messages import Style
from ekiden.speech.service import Speech, Voicing, read_format, read_seed


class ChatExchange(Exchange):
    _spoken: tuple[Speech, Voicing] | None = None

    async def _take_order(self, fields: Fields, exporting: bool) -> Order:
        if self._frontend.speech is not None:
            _recall_transcripts(fields, self._frontend.speech)
        if fields.get("modalities") in (["text", "audio"], ["audio", "text"], ["audio"]):
            speech = self._frontend.require_speech("modalities")
            voicing = _take_voicing(fields, speech)
            self._spoken = None if exporting else (speech, voicing)
        elif "audio" in fields:
            raise InvalidRequestError('audio needs modalities to be ["text", "audio"].', "audio")
        order = await super()._take_order(fields, exporting)
        if self._spoken is not None:
            speech.check_room(voicing)
        return order

    async def _collect(self, generation: OutputProcessor, reply: Reply) -> Json:
        if self._spoken is None:
            return await super()._collect(generation, reply)
        (speech, voicing), answer = self._spoken, Delta(0, 0, first=True)

        async def gather(delta: Delta) -> None:
            answer.extend(delta)

        async with speech.follow(generation, voicing, gather) as recording:
            while not recording.finished:
                data = await recording.read()
                if recording.seconds > limits.MAX_WHOLE_AUDIO_SECONDS:
                    raise InvalidRequestError(
                        f"The answer is over {limits.MAX_WHOLE_AUDIO_SECONDS:,} s long when "
                        "spoken. Stream it, or lower max_tokens.",
                        "stream",
                    )
        name, whole = _new_id(), reply.summary([answer])
        whole["choices"][0]["message"]["content"] = None
        whole["choices"][0]["message"]["audio"] = {
            "id": name,
            "data": base64.b64encode(data).decode(),
            "transcript": answer.text,
            "expires_at": speech.transcripts.keep(name, answer.text),
        }
        return whole

    async def _stream(
        self, send: Send, order: Order, generation: OutputProcessor, reply: Reply
    ) -> None:
        if self._spoken is None:
            await super()._stream(send, order, generation, reply)
            return
        (speech, voicing), name = self._spoken, _new_id()
        answer, nothing = Delta(0, 0, first=False), Delta(0, 0, first=False)
        turn = asyncio.Lock()  # text and audio are written by two tasks

        async def write(delta: Delta, audio: Json) -> None:
            chunks = reply.chunks(delta)
            for chunk in chunks:
                chunk["choices"][0]["delta"].pop("content", None)
            chunks[-1]["choices"][0]["delta"]["audio"] = audio
            async with turn:
                await self._write(send, b"".join(map(server_event, chunks)), last=False)

        async def write_text(delta: Delta) -> None:
            answer.extend(delta)
            # The id comes once, as clients join each field's strings. The finish follows the audio.
            named = {"id": name} if delta.first else {}
            unfinished = replace(delta, finish=None, called=False)
            await write(unfinished, named | {"transcript": delta.text})

        async with speech.follow(generation, voicing, write_text) as recording:
            data = b""
            while not recording.finished:
                data += await recording.read()
                # Whole samples and no padding, so that the pieces decode both apart and joined.
                if size := len(data) if recording.finished else len(data) - len(data) % 6:
                    await write(nothing, {"data": base64.b64encode(data[:size]).decode()})
                    data = data[size:]
        end = replace(
            nothing, finish=answer.finish, stop_reason=answer.stop_reason, called=answer.called
        )
        await write(end, {"expires_at": speech.transcripts.keep(name, answer.text)})
        usage = server_event(reply.summary([])) if order.include_usage else b""
        await self._write(send, usage + DONE, last=True)


def _take_voicing(fields: Fields, speech: Speech) -> Voicing:
    """Read the fields about audio, and remove them."""
    del fields["modalities"]
    audio = checks.mapping("audio", fields.pop("audio", {}))
    if fields.get("n", 1) != 1:
        raise checks.wrong("n", fields["n"], "1 when the answer is spoken")
    codec = speech.stage.pipeline.codec
    if codec is not None and fields.get("tools") and fields.get("tool_choice") != "none":
        raise InvalidRequestError("tools cannot be used when a codec speaks the answer.", "tools")
    live = fields.get("stream") is True
    style = Style(speech.read_voice("audio.voice", audio.get("voice")), read_seed(fields))
    form = read_format("audio.format", audio.get("format", "pcm16" if live else "wav"))
    if codec is not None and codec.sampling.stop_token_ids:
        fields.setdefault("stop_token_ids", codec.sampling.stop_token_ids)
    return Voicing(style, form, live)


def _recall_transcripts(fields: Fields, speech: Speech) -> None:
    """Put in place of each earlier spoken answer the words that it said."""
    messages, room = fields.get("messages"), limits.MAX_BODY_BYTES
    for place, message in enumerate(messages if isinstance(messages, list) else ()):
        if not isinstance(message, dict) or message.get("role") != "assistant":
            continue
        param = f"messages[{place}].audio"
        if (audio := message.pop("audio", None)) is None or message.get("content"):
            continue
        if (text := checks.mapping(param, audio).get("transcript")) is None:
            text = speech.transcripts.recall(checks.string(f"{param}.id", audio.get("id")))
        if text is None:
            raise InvalidRequestError(
                f"{param}.id is unknown or has expired. Send the transcript as content.", param
            )
        message["content"] = checks.string(f"{param}.transcript", text)
        if (room := room - len(text)) < 0:
            raise InvalidRequestError("The earlier answers are too long. Send fewer.", "messages")


def _new_id() -> str:
    return f"audio_{uuid.uuid4().hex}"
