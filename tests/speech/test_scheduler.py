"""Slots, order and failures, with a voice whose every sample says which input it came from."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from ekiden.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.speech.config import MAX_STREAMS, Pipeline, Piper
from ekiden.speech.events import AbortStream, Append, Frozen, Lost, Open, Read
from ekiden.speech.messages import Chunk, Rendered, Stepped, Style, VoiceInfo
from ekiden.speech.scheduler import RESUME_SECONDS
from ekiden.speech.streams import MAX_WAITING_CHUNKS
from tests.support.speech import StageHarness


class Spelling:
    """A character is one frame of 0.1 s."""

    def __init__(self, pitch, short=0):
        self.info = VoiceInfo(sample_rate=20, hop=2, left=0, right=0, cost=0.25)
        self._pitch, self._short = pitch, short

    def frames(self, chunk):
        if "!" in chunk.text:
            raise RuntimeError("a bug")
        return np.array([[ord(letter) + 1000 * chunk.style.seed for letter in chunk.text]])

    def decode(self, frames):
        samples = np.repeat(frames[0] + self._pitch, 2).astype(np.float32)
        return samples[: len(samples) - self._short]


VOICES = {"low": Spelling(0.0), "high": Spelling(0.5), "short": Spelling(0.0, short=1)}


def make_rig(window=4, **settings):
    piper = Piper(first_chunk_frames=window, chunk_frames=window)
    return StageHarness(
        Pipeline(**{"max_listeners": 99, "step_frames": 4, "piper": piper} | settings), VOICES
    )


def chunks(*texts, voice="low", seed=0, end=True):
    offsets = np.cumsum([0, *map(len, texts)]).tolist()
    made = [Chunk(Style(voice, seed), offsets[i], len(t), text=t) for i, t in enumerate(texts)]
    return [*made[:-1], replace(made[-1], last=end)]


def sound(*parts):
    voices = [VOICES[chunk.style.voice] for chunk in parts]
    return np.concatenate([v.decode(v.frames(c)) for v, c in zip(voices, parts, strict=True)])


def test_a_chunk_that_finds_its_slot_still_held_wholly_replaces_the_last():
    harness = make_rig()
    long, short = chunks("a long first chunk", "ok")
    short = replace(short, style=Style("high", seed=7))
    harness.speak(1, [long, short])
    harness.run()
    assert np.array_equal(harness.audio(1), sound(long, short))
    assert {each.slot for step in harness.steps for each in step.passes} == {0}
    assert [step.release for step in harness.steps if step.release] == [(0,)]
    assert harness.steps[-1].release == (0,)
    harness.assert_empty()


def test_a_slot_is_released_after_a_chunk_and_the_stream_is_taken_up_again():
    harness = make_rig(slots=1)
    first, second = chunks("first", "second one")
    harness.speak(1, [first])
    harness.run()
    assert (len(harness.scheduler.streams), harness.scheduler.held) == (1, set())
    harness.speak(2, chunks("a stranger", voice="high", seed=3))
    harness.run()
    harness.tell(Append(1, second))
    harness.run()
    assert harness.closed == {1: None, 2: None}
    assert np.array_equal(harness.audio(1), sound(first, second))
    harness.assert_empty()


def test_with_async_chunks_off_a_stream_waits_for_its_whole_input_and_keeps_its_slot():
    harness = make_rig(slots=1, async_chunks=False)
    parts = chunks("longer than a listener may leave unread", "second", "third")
    harness.deaf.add(1)
    harness.speak(1, parts[:2])
    harness.run()
    assert harness.steps == []
    harness.tell(Append(1, parts[2]))
    harness.speak(2, chunks("next"))
    harness.run()
    assert np.array_equal(harness.audio(1), sound(parts[0]))
    assert (harness.scheduler.held, len(harness.audio(2))) == ({0}, 0)
    harness.deaf.clear()
    harness.tell(Read(1))
    harness.run()
    assert list(harness.closed.items()) == [(1, None), (2, None)]
    assert np.array_equal(harness.audio(1), sound(*parts))
    harness.assert_empty()


def test_a_failure_of_the_stage_before_reaches_the_listener():
    harness, error = make_rig(), UnavailableError("The engine died.")
    harness.speak(1, chunks("so far so good", end=False))
    harness.advance()
    harness.tell(AbortStream(1, error))
    assert harness.closed == {1: error}
    harness.assert_empty()


@pytest.mark.parametrize("async_chunks", [True, False])
def test_a_lost_end_record_is_an_error_and_not_a_wait(async_chunks):
    harness = make_rig(stall_seconds=10, async_chunks=async_chunks)
    harness.speak(1, chunks("and", end=False))
    harness.run()
    harness.wait(9)
    harness.tell(Append(1, Chunk(Style("low"), 3)))  # a sign of life
    harness.wait(9)
    assert harness.closed == {}
    harness.wait(2)
    assert "got no input for 10 s" in str(harness.closed[1])
    harness.assert_empty()


def test_a_lost_chunk_is_an_error_and_a_repeated_or_late_one_does_nothing():
    harness, parts = make_rig(), chunks("one", "two", "three")
    harness.speak(1, [parts[0], parts[2]])
    harness.speak(2, [parts[0], parts[0], parts[1], parts[2], replace(parts[2], offset=11)])
    harness.run()
    assert "was lost" in str(harness.closed[1])
    assert np.array_equal(harness.audio(2), sound(*parts))
    harness.assert_empty()


@pytest.mark.parametrize("texts", [("abcd", "efghijkl"), ("abcd", "efghijkl", ""), ("",)])
def test_the_end_may_come_with_data_or_alone_at_an_exact_multiple_of_the_window(texts):
    harness = make_rig()
    harness.speak(1, chunks(*texts))
    harness.run()
    assert harness.closed == {1: None}
    assert "".join(chr(int(sample)) for sample in harness.audio(1)[::2]) == "".join(texts)
    harness.assert_empty()


@pytest.mark.parametrize(("budget", "together"), [(3, 1), (7, 1), (8, 2), (11, 2), (12, 3)])
def test_a_pass_runs_whole_or_waits_when_ready_chunks_exceed_the_budget(budget, together):
    harness = make_rig(step_frames=budget)
    opens = [Open(name, "low") for name in range(5)]
    harness.tell(*opens, *(Append(name, chunks("abcd")[0]) for name in range(5)))
    harness.run()
    assert max(len(step.passes) for step in harness.steps) == together
    assert [each.frames for step in harness.steps for each in step.passes] == [4] * 5
    assert harness.closed == dict.fromkeys(range(5))


def test_a_decoder_that_leaves_a_hole_or_a_bug_fails_one_stream_alone():
    harness = make_rig(step_frames=99)
    harness.speak(1, chunks("abcdefgh", voice="short"))
    harness.speak(2, chunks("fine", "oh!"))
    harness.speak(3, chunks("untouched"))
    harness.run()
    assert "too few samples" in str(harness.closed[1])
    assert "log has the details" in str(harness.closed[2])
    assert np.array_equal(harness.audio(3), sound(*chunks("untouched")))
    harness.assert_empty()


def test_a_hang_up_while_the_stage_waits_for_a_chunk_leaves_nothing():
    harness, parts = make_rig(), chunks("one", "two")
    harness.speak(1, parts[:1])
    harness.run()
    harness.tell(AbortStream(1), Append(1, parts[1]))
    harness.assert_empty()
    assert np.array_equal(harness.audio(1), sound(parts[0]))


def test_the_stream_nearest_to_running_dry_goes_first():
    harness, texts = make_rig(), {1: "a" * 12, 2: "b" * 4, 3: "c" * 8}
    parts = {name: chunks(text, "z") for name, text in texts.items()}
    for name in texts:
        harness.speak(name, parts[name][:1])
        harness.run()
    harness.tell(Open(4, "low", live=False), Open(5, "low"))
    newcomers = (Append(name, chunks("z")[0]) for name in (4, 5))
    harness.tell(*newcomers, *(Append(name, parts[name][1]) for name in texts))
    harness.run()
    assert list(harness.closed) == [2, 3, 5, 1, 4]


def test_a_listener_that_cannot_be_fed_in_real_time_is_refused_up_front():
    harness = make_rig(max_listeners=None)  # each takes a quarter of the stage's time
    harness.tell(*(Open(name, "low") for name in range(4)), Open(4, "low", live=False))
    assert list(harness.closed) == [3]
    assert isinstance(harness.closed[3], OverloadedError)
    harness.tell(AbortStream(0), Open(5, "low"))
    assert 5 in harness.scheduler.streams


def test_admission_follows_the_measured_cost_and_always_takes_a_lone_listener():
    harness = make_rig(max_listeners=None)
    harness.speak(1, chunks("abcd"))
    harness.tell(Rendered(bytes(32), frames=4, seconds=10.0), Stepped((0,)))
    harness.tell(Open(2, "low"), Open(3, "low"))
    assert list(harness.scheduler.streams) == [2]


def test_while_the_model_leaves_one_listener_in_a_gap_it_gets_no_other():
    harness = make_rig(max_listeners=None)
    harness.speak(1, chunks("abcd", end=False), from_model=True)
    harness.run()
    harness.wait(1)
    harness.tell(Open(2, "low", from_model=True), Open(3, "low"))
    assert list(harness.scheduler.streams) == [1, 3]


def test_streams_and_their_logs_are_bounded():
    harness = make_rig(async_chunks=False)
    harness.tell(*(Open(name, "low", live=False) for name in range(MAX_STREAMS + 1)))
    assert isinstance(harness.closed[MAX_STREAMS], OverloadedError)
    harness.tell(*(Append(0, chunk) for chunk in chunks(*"a" * (MAX_WAITING_CHUNKS + 1))))
    assert isinstance(harness.closed[0], InvalidRequestError)


def test_a_listener_that_stops_reading_pins_no_slot_and_is_dropped_once_it_has_played_out():
    harness = make_rig(stall_seconds=10)
    harness.deaf.add(1)
    harness.speak(1, chunks("a" * 50, "b" * 50))
    harness.run()
    assert (len(harness.audio(1)), harness.scheduler.held) == (100, set())
    harness.wait(14)
    assert harness.closed == {}
    harness.wait(2)
    assert "read no audio" in str(harness.closed[1])
    harness.assert_empty()


def test_an_input_that_kills_the_stage_twice_is_dropped_and_its_neighbour_goes_on():
    harness = make_rig()
    harness.speak(1, chunks("poison"))
    harness.speak(2, chunks("innocent"))
    for _ in range(2):
        harness.tell(Lost())
        harness.start()
    harness.run()
    assert "died twice" in str(harness.closed[1])
    assert np.array_equal(harness.audio(2), sound(*chunks("innocent")))


def test_a_frozen_stage_is_replaced_and_one_that_stays_dead_ends_its_streams():
    harness = make_rig()
    harness.speak(1, chunks("hello"))
    harness.wait(7)
    assert harness.others == [Frozen()]
    harness.tell(Lost(), Open(2, "low"))
    assert "restarting" in str(harness.closed[2])
    harness.wait(RESUME_SECONDS)
    assert isinstance(harness.closed[1], UnavailableError)
    harness.assert_empty()


@pytest.mark.parametrize("async_chunks", [True, False])
def test_any_mix_of_arrivals_aborts_and_deaths_gives_each_stream_its_own_audio(async_chunks):
    finished = 0
    for seed in range(100):
        draw = random.Random(seed)
        slots, budget = draw.randint(1, 3), draw.randint(1, 16)
        harness = make_rig(
            draw.randint(1, 6), slots=slots, step_frames=budget, async_chunks=async_chunks
        )
        scripts = {}
        for name in range(6):
            texts = ["".join(draw.choices("abc", k=draw.randint(0, 12))) for _ in range(4)]
            scripts[name] = chunks(*texts, voice=draw.choice(["low", "high"]), seed=name)
            harness.tell(Open(name, scripts[name][0].style.voice, live=draw.random() < 0.8))
        unsent, aborted = {name: list(parts) for name, parts in scripts.items()}, set()
        while any(unsent.values()):
            name, action = draw.randrange(6), draw.random()
            if action < 0.01:
                aborted.add(name)
                harness.tell(AbortStream(name))
            elif action < 0.02:
                harness.tell(Lost())
                harness.start()
            elif action < 0.3 and unsent[name]:
                harness.tell(Append(name, unsent[name].pop(0)))
            else:
                harness.wait(draw.random() / 10)
                harness.advance()
            assert len(harness.scheduler.held) <= slots
        harness.assert_empty()
        for name, parts in scripts.items():
            heard, whole = harness.audio(name), sound(*parts)
            assert np.array_equal(heard, whole[: len(heard)]), seed
            if name not in aborted and "died twice" not in str(harness.closed[name]):
                assert (harness.closed[name], len(heard)) == (None, len(whole)), seed
                finished += 1
    assert finished > 400
