"""The drafting policy on a real core, in virtual time, with a draft model of a known quality."""

import random
from types import SimpleNamespace

import pytest

from ekiden.engine.drafter import ModelDrafter
from ekiden.protocol.costs import Costs, Targets
from ekiden.protocol.forward_batch import SequenceOutput
from ekiden.protocol.messages import Submit
from ekiden.protocol.persistent_batch import PersistentBatch
from ekiden.protocol.scheduler_output import SchedulerOutput
from tests.support.core_harness import CoreHarness, generate

VOCAB = 50_000
TARGET = Costs(step=0.21, token=0.025)
CHEAP, AS_SLOW_AS_THE_TARGET = Costs(step=0.009, token=0.0014), TARGET


def token_after(context):
    return random.Random(context.prompt[0] * 10**5 + len(context.output)).randrange(1, VOCAB)


class Rig(CoreHarness):
    """It also plays the target's timer and the draft model. Rows cost time in tiles of six."""

    slot_tokens = 1024

    def __init__(self, costs, accuracy, itl=None):
        super().__init__()
        self.draft_costs, self.accuracy = costs, accuracy
        self.cost_model = SimpleNamespace(costs=TARGET)
        self.seconds, self.gaps, self.passes, self.slots = 0.0, [], 0, {}
        self.random = random.Random(0)
        settings = {"vocab_size": VOCAB, "max_model_len": 4096, "costs": TARGET}
        settings |= {"speculation_rows": 12, "targets": Targets(1e6, itl)}
        engine = self.start("E", 4096, has_draft_model=costs is not None, **settings)
        engine.batch = PersistentBatch(1, ModelDrafter(self, self, VOCAB))

    def serve(self, streams, prompt_tokens, max_tokens):
        """Returns the seconds of the steps that decode."""
        self.gaps = []
        prompts = (self.random.sample(range(VOCAB), prompt_tokens) for _ in range(streams))
        self.send("E", *(Submit(generate(str(p[0]), p, max_tokens)) for p in prompts))
        return sum(self.gaps)

    def carry_out(self, name, command):
        self.seconds = 0.0
        super().carry_out(name, command)
        if isinstance(command, SchedulerOutput) and self.decoded:
            self.gaps.append(self.seconds)

    def spend(self, seconds):
        self.last_seconds = seconds
        self.seconds += seconds

    def forward(self, name, batch):
        rows = sum(len(chunk.tokens) for chunk in batch.chunks)
        self.decoded = all(chunk.sample and chunk.sample.output for chunk in batch.chunks)
        self.spend(0.23 + 0.004 * rows + 0.16 * ((rows - 1) // 6))
        return [SequenceOutput(tuple(self.verify(chunk))) for chunk in batch.chunks]

    def verify(self, chunk):
        if chunk.sample:
            context = SimpleNamespace(prompt=chunk.sample.prompt, output=[*chunk.sample.output])
            for draft in (*chunk.tokens[len(chunk.tokens) - chunk.sample.num_draft_tokens :], -1):
                context.output.append(token := token_after(context))
                yield token
                if token != draft:
                    return

    def costs(self):
        return self.draft_costs

    def progress(self, name, length):
        skipped, read = self.slots.get(name, (length, length))
        return length - skipped, length - read

    def restart(self, name, skipped, keep):
        self.slots[name] = [skipped, skipped]
        return True

    def read(self, name, context, count):
        self.slots[name][1] += count
        self.spend(self.draft_costs.step + self.draft_costs.prefill(0, count))

    def sample(self, contexts):
        self.passes += 1
        seconds, samples = self.draft_costs.step, []
        for name, context in contexts.items():
            length = len(context.prompt) + len(context.output)
            seconds += self.draft_costs.prefill(self.slots[name][1], length)
            self.slots[name][1] = length
            # It is as sure of itself when it is never right.
            probability = self.random.uniform(0.3, 1)
            is_right = self.random.random() < self.accuracy * probability**0.8
            samples.append((token_after(context) if is_right else 0, probability))
        self.spend(seconds)
        return samples

    def rewind(self, name, length):
        self.slots[name][1] = min(self.slots[name][1], length)

    def release(self, name):
        self.slots.pop(name, None)


def speedup(rig, *workload):
    return Rig(None, 0).serve(*workload) / rig.serve(*workload)


@pytest.mark.parametrize("prompt_tokens", [40, 2000])
def test_a_good_cheap_draft_model_saves_a_third_of_the_time(prompt_tokens):
    assert speedup(Rig(CHEAP, 1), 1, prompt_tokens, 128) > 1.5


@pytest.mark.parametrize(
    ("costs", "accuracy"), [(CHEAP, 0), (CHEAP, 0.3), (CHEAP, 1), (AS_SLOW_AS_THE_TARGET, 1)]
)
@pytest.mark.parametrize(
    "workload", [(1, 40, 300), (1, 2000, 8), (1, 40, 24), (4, 40, 64), (6, 40, 64), (16, 40, 16)]
)
def test_no_workload_loses_a_twentieth(costs, accuracy, workload):
    assert speedup(Rig(costs, accuracy), *workload) > 0.95


def test_answers_that_max_tokens_cut_short_do_not_stop_drafting_for_the_next():
    rig = Rig(CHEAP, 1)
    for _ in range(4):
        rig.serve(1, 40, 6)
    rig.serve(1, 40, 64)
    assert max(rig.gaps[:5]) > rig.gaps[0]  # it has begun to draft


def test_an_answer_that_copies_the_prompt_never_runs_the_draft_model():
    rig = Rig(CHEAP, 1)
    text = [token_after(SimpleNamespace(prompt=(7,), output=range(n))) for n in range(100)]
    rig.send("E", Submit(generate("a", (7, *text, 8), 100)))
    assert rig.nodes["E"].status.drafted_tokens["right"] > 80
    assert rig.passes == 0


def test_catching_up_and_drafting_keep_within_the_itl_target():
    rig = Rig(CHEAP, 1, itl=0.5)
    assert speedup(rig, 1, 2000, 200) > 1.3
    assert max(rig.gaps) < 0.5


def test_a_draft_model_that_seems_too_slow_is_still_tried_now_and_then():
    rig = Rig(Costs(step=0.3, token=0.0014), 1)
    rig.serve(1, 40, 400)
    assert 2 <= rig.passes <= 400 / 32
