"""The pipeline file, and `--voice`. docs/speech.md describes each key."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from ekiden.config.options import Options
from ekiden.errors import EkidenError
from ekiden.text_files import read_text

VERSION = 1
MAX_FILE_BYTES = 2**16
MAX_VOICES = 64
MAX_STREAMS = 256

_Frames = Annotated[int, Meta(ge=1, le=4096)]
_Context = Annotated[int, Meta(ge=0, le=1024)]
_Token = Annotated[int, Meta(ge=0, lt=2**31)]
_Name = Annotated[str, Meta(min_length=1)]

_PLACEHOLDER = re.compile(r"\{(input|voice)\}")


class Piper(Struct, frozen=True, forbid_unknown_fields=True):
    voices: tuple[_Name, ...] = ()
    first_clause_words: Annotated[int, Meta(ge=1, le=30)] = 2
    first_chunk_frames: _Frames = 8
    chunk_frames: _Frames = 128


class CodecSampling(Struct, frozen=True, forbid_unknown_fields=True):
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: _Token = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    stop_token_ids: Annotated[tuple[_Token, ...], Meta(max_length=256)] = ()


class Codec(Struct, frozen=True, forbid_unknown_fields=True):
    decoder: _Name
    first_tokens: Annotated[tuple[_Token, ...], Meta(min_length=1, max_length=64)]
    codebook_size: Annotated[int, Meta(ge=2)] | None = None
    first_chunk_frames: _Frames = 4
    chunk_frames: _Frames = 25
    left_context_frames: _Context | None = None
    right_context_frames: _Context | None = None
    exact: bool = True
    prompt: str = "{input}"
    voices: Annotated[tuple[_Name, ...], Meta(min_length=1, max_length=MAX_VOICES)] = ("default",)
    sampling: CodecSampling = CodecSampling()

    def prompt_for(self, text: str, voice: str) -> str:
        # In one pass, so that braces in the user's text stay text.
        return _PLACEHOLDER.sub(lambda found: text if found[1] == "input" else voice, self.prompt)


class Pipeline(Struct, frozen=True, forbid_unknown_fields=True):
    version: int = VERSION
    async_chunks: bool = True
    slots: Annotated[int, Meta(ge=1, le=MAX_STREAMS)] = 8
    step_frames: _Frames = 32
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = None
    max_listeners: Annotated[int, Meta(ge=1, le=MAX_STREAMS)] | None = None
    stall_seconds: Annotated[float, Meta(ge=0.1, le=3600)] = 120.0
    piper: Piper = Piper()
    codec: Codec | None = None

    def window(self, index: int) -> int:
        """The frames in a stream's pass of this number: small for a quick start, then doubling."""
        sizes = self.codec or self.piper
        return min(sizes.first_chunk_frames << min(index, 12), sizes.chunk_frames)


_TABLES: dict[str, type[Struct]] = {
    "": Pipeline,
    "piper": Piper,
    "codec": Codec,
    "codec.sampling": CodecSampling,
}


def read_pipeline(options: Options) -> Pipeline | None:
    """What the flags ask for, or None for no speech."""
    if options.speech.pipeline is None and not options.speech.voice:
        return None
    pipeline = (
        Pipeline() if options.speech.pipeline is None else read_file(Path(options.speech.pipeline))
    )
    voices = tuple(dict.fromkeys(options.speech.voice + pipeline.piper.voices))
    if pipeline.codec is not None and voices:
        raise EkidenError(f"{options.speech.pipeline} has a [codec] table, so leave --voice out.")
    if pipeline.codec is None and not voices:
        raise EkidenError(
            f"{options.speech.pipeline} names nothing to speak with. "
            "Add a [codec] table or piper.voices to it, or pass --voice."
        )
    if len(voices) > MAX_VOICES:
        raise EkidenError(f"There are {len(voices)} voices, but the limit is {MAX_VOICES}.")
    return replace(pipeline, piper=replace(pipeline.piper, voices=voices))


def read_file(path: Path) -> Pipeline:
    text = read_text(path.expanduser(), MAX_FILE_BYTES)
    try:
        values = _parse(text)
        _check_version(values.get("version"))
        _check_keys(values, "")
        pipeline = _convert(values)
        _check_codec(pipeline, values)
    except EkidenError as error:
        raise EkidenError(f"{path}: {error}") from None
    folder = path.expanduser().parent
    if pipeline.codec is not None:
        decoder = _resolve_path(folder, pipeline.codec.decoder)
        return replace(pipeline, codec=replace(pipeline.codec, decoder=decoder))
    voices = tuple(_resolve_path(folder, voice) for voice in pipeline.piper.voices)
    return replace(pipeline, piper=replace(pipeline.piper, voices=voices))


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Escaped, as the cause may be a character that an editor does not show.
        place = re.search(r"at line (\d+)", str(error))
        line = ascii(text.split("\n")[int(place[1]) - 1][:80]) if place else ""
        raise EkidenError(f"is not valid TOML: {error}. {line}".strip()) from None


def _check_version(version: object) -> None:
    if version is None:
        raise EkidenError(f"version is missing. Start the file with: version = {VERSION}")
    if isinstance(version, int) and version != VERSION:
        raise EkidenError(f"version is {version!r}, but this Ekiden reads version {VERSION}.")


def _check_keys(values: dict[str, Any], table: str) -> None:
    for key, value in values.items():
        name = f"{table}.{key}".lstrip(".")
        if key not in _TABLES[table].__struct_fields__:
            raise EkidenError(f"{name!r} is not a known key. {_hint(key, table)}")
        if name in _TABLES and isinstance(value, dict):
            _check_keys(value, name)


def _hint(key: str, table: str) -> str:
    for owner, kind in _TABLES.items():
        if key in kind.__struct_fields__ and (owner != "piper" or not table.startswith("codec")):
            return f"It belongs under [{owner}]." if owner else "It belongs above the first table."
    known = _TABLES[table].__struct_fields__
    if close := difflib.get_close_matches(key.lower(), known, 1):
        return f"Did you mean {close[0]}?"
    return f"The keys here are {', '.join(known)}."


def _convert(values: dict[str, Any]) -> Pipeline:
    try:
        return msgspec.convert(values, Pipeline)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).replace("`", "").partition(" - at $.")
        if missing := re.fullmatch(r"Object missing required field (\w+)", cause):
            raise EkidenError(f"{key}.{missing[1]} is missing.") from None
        raise EkidenError(f"{key} is wrong. {cause.replace(' | null', '')}.") from None


def _check_codec(pipeline: Pipeline, values: dict[str, Any]) -> None:
    codec = pipeline.codec
    if codec is None:
        return
    if "piper" in values:
        raise EkidenError("piper and codec are both set, but a pipeline has one of them.")
    if "{input}" not in codec.prompt:
        raise EkidenError("codec.prompt has no {input}, which stands for the text to speak.")
    if len(codec.voices) > 1 and "{voice}" not in codec.prompt:
        raise EkidenError("codec.voices lists several, but codec.prompt has no {voice}.")
    if not codec.exact and None in (codec.left_context_frames, codec.right_context_frames):
        raise EkidenError(
            "codec.exact is false, so set codec.left_context_frames and codec.right_context_frames."
        )


def _resolve_path(folder: Path, name: str) -> str:
    """A path in the file is relative to the file. Anything else is a name on the hub."""
    path = folder / Path(name).expanduser()
    local = name.startswith((".", "/", "~")) or name.endswith(".onnx") or _exists(path)
    return str(path.absolute()) if local else name


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # too long to be a path
        return False
