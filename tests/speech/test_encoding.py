import io
import wave

import numpy as np
import pytest

from ekiden.speech.encoding import FORMATS, Encoder
from tests.support.speech import read_audio, read_pcm

pytestmark = pytest.mark.slow  # they need PyAV


def tone(rate, seconds=2):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)).astype(np.float32)


def encode(name, samples, pieces, whole=False):
    encoder = Encoder(FORMATS[name], 22_050, whole)
    parts = [encoder.add(part.tobytes()) for part in np.array_split(samples, pieces)]
    return [*parts, encoder.finish()]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_streams_the_sound_and_the_pieces_change_no_byte(name):
    parts = encode(name, tone(22_050), 7)
    data = b"".join(parts)
    assert len(b"".join(parts[:4])) > len(data) / 3
    assert data == b"".join(encode(name, tone(22_050), 1))
    heard = read_pcm(data) if name.startswith("pcm") else read_audio(data)
    if name in ("mp3", "aac", "opus"):
        assert len(heard) == pytest.approx(48_000, abs=2400)
        assert np.abs(np.fft.rfft(heard[12_000:36_000])).argmax() == 440
    else:
        assert len(heard) == 48_000
        assert np.abs(heard - tone(24_000))[100:-100].max() < 1e-3


def test_a_whole_wav_has_its_true_length_and_loud_samples_clip():
    with wave.open(io.BytesIO(encode("wav", 4 * tone(22_050), 3, whole=True)[-1])) as file:
        assert (file.getnframes(), file.getframerate(), file.getnchannels()) == (48_000, 24_000, 1)
        heard = read_pcm(file.readframes(48_000))
    assert np.abs(heard - np.clip(4 * tone(24_000), -1, 1))[100:-100].max() < 1e-2


@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac", "wav"])
def test_no_speech_is_a_moment_of_silence_that_players_can_open(name):
    assert np.abs(read_audio(Encoder(FORMATS[name], 22_050).finish())).max() < 1e-3
