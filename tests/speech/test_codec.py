"""Tiny Mimi and DAC decoders, against one whole call to transformers."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from ekiden.errors import EkidenError
from ekiden.speech.codes import CodeCutter, check_vocabulary
from ekiden.speech.config import Codec, CodecSampling, Pipeline
from ekiden.speech.messages import StageSetup, Style, VoiceInfo
from ekiden.speech.runner import load_voices
from tests.support.speech import StageHarness, build_codec, decode_whole

FIRST_TOKENS = (100, 200, 300)


@pytest.fixture(scope="module", params=["mimi", "dac"])
def tiny(request, tmp_path_factory):
    folder, threads = tmp_path_factory.mktemp(request.param), torch.get_num_threads()
    yield build_codec(request.param, folder), Codec(str(folder), FIRST_TOKENS)
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def voices(tiny):
    return load(tiny[1])


def load(codec):
    return load_voices(StageSetup(Pipeline(codec=codec), {"default": codec.decoder}, threads=1))


def random_frames(count, seed=0):
    return np.random.default_rng(seed).integers(64, size=(count, len(FIRST_TOKENS)))


def speak(pipeline, voices, *scripts):
    harness = StageHarness(replace(pipeline, max_listeners=99), voices)
    for name, frames in enumerate(scripts):
        cutter = CodeCutter(pipeline, Style("default"), voices["default"].info)
        tokens = (frames + FIRST_TOKENS).reshape(-1).tolist()
        harness.speak(name, cutter.add(tokens[:-2], False) + cutter.add(tokens[-2:], True))
    harness.assert_empty()
    assert harness.closed == dict.fromkeys(range(len(scripts)))
    return [harness.audio(name) for name in range(len(scripts))]


def test_the_tiny_decoders_depend_on_their_codes(tiny):
    one, other = (decode_whole(tiny[0], random_frames(20, seed)) for seed in (1, 2))
    assert np.abs(one - other).max() > 0.02


@pytest.mark.parametrize(
    ("first", "size", "async_chunks"), [(1, 1, True), (2, 7, True), (25, 25, True), (4, 25, False)]
)
def test_streamed_audio_equals_whole_audio_with_any_neighbours(
    tiny, voices, first, size, async_chunks
):
    model, codec = tiny
    codec = replace(codec, first_chunk_frames=first, chunk_frames=size)
    pipeline = Pipeline(codec=codec, async_chunks=async_chunks, slots=2, step_frames=64)
    scripts = [random_frames(count, seed=count) for count in (50, 1, 25, 37)]
    together = speak(pipeline, voices, *scripts)
    for frames, streamed in zip(scripts, together, strict=True):
        whole = decode_whole(model, frames)
        assert len(streamed) == len(whole)
        assert np.abs(streamed - whole).max() < 1e-4
    assert np.array_equal(speak(pipeline, voices, scripts[2])[0], together[2])


def test_too_little_context_is_refused_with_the_amount_that_is_needed(tiny, voices):
    needed = voices["default"].info.left
    with pytest.raises(EkidenError, match=f"left_context_frames is 2, but .* needs {needed} "):
        load(replace(tiny[1], left_context_frames=2, right_context_frames=16))


def test_inexact_decoding_keeps_the_length_even_if_the_decoder_runs_short(tiny):
    model, codec = tiny
    codec = replace(codec, left_context_frames=0, right_context_frames=0, exact=False)
    frames = random_frames(28)  # chunks of 4, 8 and 16
    (streamed,), whole = (
        speak(Pipeline(codec=codec), load(codec), frames),
        decode_whole(model, frames),
    )
    assert (
        len(streamed)
        == len(whole)
        == 28 * load(codec)["default"].info.hop - 8 * (model.config.model_type == "dac")
    )
    assert np.abs(streamed - whole).max() > 1e-3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first_tokens": (0,) * 5}, "codec.first_tokens lists 5 codebooks, but the decoder has 4"),
        ({"codebook_size": 65}, "codec.codebook_size is 65, but the decoder's is 64"),
    ],
)
def test_a_file_that_disagrees_with_its_decoder_names_the_key(tiny, change, message):
    with pytest.raises(EkidenError, match=message):
        load(replace(tiny[1], **change))


def test_a_folder_with_another_kind_of_model_names_the_key(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(EkidenError, match=r"codec\.decoder.*llama model, not mimi or dac"):
        load(Codec(str(tmp_path), (0,)))


def test_ids_beyond_the_models_vocabulary_name_the_key():
    check_vocabulary(Codec("any", FIRST_TOKENS), 64, 364)
    with pytest.raises(EkidenError, match=r"codec\.first_tokens .* up to 363"):
        check_vocabulary(Codec("any", FIRST_TOKENS), 64, 363)
    with pytest.raises(EkidenError, match="stop_token_ids has 999"):
        check_vocabulary(Codec("any", (0,), sampling=CodecSampling(stop_token_ids=(999,))), 64, 99)


def test_text_tokens_and_broken_frames_do_not_shift_the_codes_after_them():
    voice = VoiceInfo(1, 1, 0, 0, 1.0, codebook_size=64)
    cutter = CodeCutter(Pipeline(codec=Codec("any", FIRST_TOKENS)), Style("default"), voice)
    tokens = [7, 101, 202, 8, 303, 104, 205, 106, 207, 308, 209, 310, 111, 212]
    (chunk,) = cutter.add(tokens, last=True)
    assert (chunk.codes, chunk.last) == (((1, 2, 3), (6, 7, 8)), True)
