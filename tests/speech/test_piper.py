"""Real Piper voices."""

from pathlib import Path

import numpy as np
import pytest

from ekiden.errors import EkidenError
from ekiden.speech.config import Pipeline, Piper
from ekiden.speech.messages import StageSetup, Style
from ekiden.speech.runner import load_voices
from ekiden.speech.text.clauses import ClauseCutter
from ekiden.speech.weights import find_weights
from tests.support.speech import OTHER_VOICE, VOICE, StageHarness

pytestmark = pytest.mark.slow

TEXT = "Hand it over. Now run!"


def load(*names):
    pipeline = Pipeline(piper=Piper(names))
    return load_voices(StageSetup(pipeline, find_weights(pipeline), threads=1))


@pytest.fixture(scope="module")
def voices():
    return load(VOICE, OTHER_VOICE)


def speak(voices, *styles, sizes=(8, 128), async_chunks=True):
    piper = Piper(first_chunk_frames=sizes[0], chunk_frames=sizes[1])
    harness = StageHarness(
        Pipeline(1, async_chunks, 2, step_frames=999, max_listeners=9, piper=piper), voices
    )
    for name, style in enumerate(styles):
        harness.speak(name, ClauseCutter(style, is_english=True).add(TEXT, last=True))
    harness.assert_empty()
    assert harness.closed == dict.fromkeys(range(len(styles)))
    return [harness.audio(name) for name in range(len(styles))], harness.steps


@pytest.fixture(scope="module")
def whole(voices):
    return speak(voices, Style(VOICE), Style(OTHER_VOICE), async_chunks=False)[0]


@pytest.mark.parametrize("sizes", [(1, 13), (32, 32), (8, 128)])
def test_two_voices_in_one_step_each_equal_their_whole_audio(voices, whole, sizes):
    streamed, steps = speak(voices, Style(VOICE), Style(OTHER_VOICE), sizes=sizes)
    assert any(len(step.passes) == 2 for step in steps)
    for ours, reference in zip(streamed, whole, strict=True):
        assert len(ours) == len(reference)
        assert np.abs(reference).max() > 0.05
        assert np.abs(ours - reference).max() < 1e-4
    assert not np.array_equal(*whole)


def test_the_seed_reaches_the_voice_and_neighbours_change_no_bit(voices):
    (alone,), _ = speak(voices, Style(VOICE, seed=-5))
    (other, fast, again), _ = speak(
        voices, Style(VOICE, 6), Style(VOICE, -5, 2.0), Style(VOICE, -5)
    )
    assert np.array_equal(alone, again)
    assert not np.array_equal(alone, other)
    assert len(fast) < 0.75 * len(alone)


def test_without_noise_the_two_halves_equal_pipers_own_whole_graph(tmp_path):
    import onnxruntime
    from piper import PiperVoice, SynthesisConfig

    source = Path(find_weights(Pipeline(piper=Piper((VOICE,))))[VOICE])
    settings = Path(f"{source}.json").read_text()
    settings = settings.replace('"noise_scale": 0.667', '"noise_scale": 0')
    (tmp_path / "calm.onnx.json").write_text(settings.replace('"noise_w": 0.333', '"noise_w": 0'))
    (tmp_path / "calm.onnx").symlink_to(source)
    (ours,), _ = speak(load(str(tmp_path / "calm.onnx")), Style("calm"))
    onnxruntime.set_default_logger_severity(3)
    parts = PiperVoice.load(tmp_path / "calm.onnx").synthesize(
        TEXT, SynthesisConfig(normalize_audio=False)
    )
    reference = np.concatenate([part.audio_float_array for part in parts])
    assert len(ours) == len(reference)
    assert np.abs(ours - reference).max() < 1e-4


def test_a_voice_that_cannot_be_used_says_why(tmp_path):
    with pytest.raises(EkidenError, match=r"neither a Piper \.onnx file nor a name like"):
        load("ljspeech")
    path = tmp_path / "broken.onnx"
    path.write_bytes(b"not a model")
    with pytest.raises(EkidenError, match=r"broken\.onnx\.json: No such file"):
        load(str(path))
    Path(f"{path}.json").write_text("{}")
    with pytest.raises(EkidenError, match="does not hold a Piper voice's settings"):
        load(str(path))
    source = find_weights(Pipeline(piper=Piper((VOICE,))))[VOICE]
    Path(f"{path}.json").write_text(Path(f"{source}.json").read_text())
    with pytest.raises(EkidenError, match="is not a Piper voice that can be run"):
        load(str(path))
