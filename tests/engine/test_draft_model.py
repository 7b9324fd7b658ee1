"""A real draft model: its drafts, its private KV cache, and what it refuses."""

import json
import shutil
from types import SimpleNamespace

import pytest

from ekiden import LLM, SamplingParams
from ekiden.cluster.supervisor import plan_workers
from ekiden.config.options import make_options
from ekiden.engine.draft_model import DraftModel, load_draft_runner
from ekiden.engine.drafter import ModelDrafter
from ekiden.errors import EkidenError
from ekiden.protocol.costs import Costs, Targets
from ekiden.protocol.messages import Submit
from ekiden.protocol.persistent_batch import PersistentBatch
from ekiden.protocol.requests import Sampling
from tests.engine.test_exactness import GREEDY, SEEDED, RealRig
from tests.support import tiny_models
from tests.support.core_harness import generate
from tests.support.runner_harness import random_tokens

OPTIONS = make_options(device="cpu", threads=1).model
SLOW_TARGET = SimpleNamespace(last_seconds=1.0, cost_model=SimpleNamespace(costs=Costs(step=1.0)))


class CheapDraftModel(DraftModel):
    last_seconds = 1e-4

    def costs(self):
        return Costs(step=1e-4, token=1e-6)


def compare(target, draft, requests, budget=2**28, **options):
    """Assert that a hand-off to a drafting worker changes no bit. Returns its draft outcomes."""
    rig, answers = RealRig(target, **options), []
    model = CheapDraftModel(load_draft_runner(draft, target, OPTIONS, None), budget, 6, None)
    assert model.cache_bytes <= budget / 8
    for rows in (0, 12):
        rig.start("P")
        engine = rig.start("D", speculation_rows=rows, has_draft_model=True, targets=Targets(9, 9))
        drafter = ModelDrafter(model, SLOW_TARGET, engine.config.vocab_size)
        engine.batch = PersistentBatch(len(rig.layout.groups), drafter)
        named = [generate(f"{rows}-{i}", *request) for i, request in enumerate(requests)]
        rig.hand_off(named[0])
        rig.send("D", *map(Submit, named[1:]))
        answers.append([rig.answer(request) for request in named])
        rig.assert_nothing_held()
    assert answers[0] == answers[1]
    return engine.status.drafted_tokens


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_model_that_drafts_for_itself_is_never_wrong_greedy_or_seeded(family):
    folder = tiny_models.cached(family)
    requests = [(random_tokens(40, i), 30, s) for i, s in enumerate((SEEDED, GREEDY, SEEDED))]
    drafted = compare(folder, folder, requests, quantization="int8")
    assert drafted["right"] > 40
    assert drafted["wrong"] == 0


def test_wrong_drafts_change_no_bit_and_do_not_spoil_the_next_ones():
    folder = tiny_models.cached("llama")  # the draft is in int8, and the target is not
    drafted = compare(folder, folder, [(random_tokens(20), 100, SEEDED)])
    assert drafted["right"] > drafted["wrong"] / 4 > 2


def test_preemption_and_forks_change_no_bit_and_strand_no_slot():
    folder = tiny_models.cached("llama")
    rig, answers = RealRig(folder, quantization="int8"), []
    model = CheapDraftModel(load_draft_runner(folder, folder, OPTIONS, None), 2**28, 6, None)
    for rows in (0, 12):
        settings = {"speculation_rows": rows, "has_draft_model": True, "targets": Targets(9, 9)}
        engine = rig.start("D", blocks=9, **settings)
        drafter = ModelDrafter(model, SLOW_TARGET, engine.config.vocab_size)
        engine.batch = PersistentBatch(len(rig.layout.groups), drafter)
        named = [
            generate(f"{rows}-{i}", random_tokens(20, i), 60, SEEDED, choices=(0, 1))
            for i in range(2)
        ]
        rig.send("D", *map(Submit, named))
        answers.append([rig.answer(request, choice=c) for request in named for c in (0, 1)])
        rig.assert_nothing_held()
    assert answers[0] == answers[1]
    assert engine.status.preemptions > 0
    assert engine.status.drafted_tokens["right"] > 40
    assert all(model.restart(-index, 0, keep=range(-6, 10**6)) for index in range(1, 7))


def test_streams_share_one_short_slot_and_outgrow_it():
    folder = tiny_models.cached("llama")
    requests = [(random_tokens(100, i), 60, GREEDY) for i in range(3)]
    assert sum(compare(folder, folder, requests, budget=2**19).values()) > 20


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_either_model_may_have_more_embeddings(padded):
    folders = dict.fromkeys(("target", "draft"), tiny_models.cached("llama"))
    folders[padded] = tiny_models.cached("llama", vocab_size=65536)
    extra = 60_000 if padded == "target" else 5
    sampling = Sampling(seed=3, repetition_penalty=1.1, logit_bias=((extra, 1.0),))
    drafted = compare(**folders, requests=[((extra, *random_tokens(9)), 30, sampling)])
    assert drafted["wrong"] > 0


def test_a_cache_with_no_room_for_the_draft_model_is_refused():
    folder = tiny_models.cached("llama")
    with pytest.raises(EkidenError, match="Raise --kv-cache-memory-bytes"):
        DraftModel(load_draft_runner(folder, folder, OPTIONS, None), 2**16, 6, None)


def test_another_vocabulary_is_refused(tmp_path):
    target = tiny_models.cached("llama")
    draft = shutil.copytree(target, tmp_path / "draft")
    tokenizer = json.loads((draft / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["cat"], vocab["dog"] = vocab["dog"], vocab["cat"]
    (draft / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(EkidenError, match=r"another vocabulary: its token [\d,]+ is '(cat|dog)'"):
        load_draft_runner(draft, target, OPTIONS, None)


def test_an_added_token_may_spell_its_spaces_either_way(tmp_path):
    """llama.cpp's converter writes Gemma's runs of U+2581 as spaces."""
    folders = []
    for name, space in (("draft", " "), ("target", "\u2581")):
        folders.append(shutil.copytree(tiny_models.cached("llama"), tmp_path / name))
        path = folders[-1] / "tokenizer.json"
        path.write_text(path.read_text().replace("<gh_stars>", space * 2))
    load_draft_runner(*folders, OPTIONS, None)


def test_the_flag_needs_speculation():
    with pytest.raises(EkidenError, match="drop it, or --no-enable-speculation"):
        make_options(speculative_model="small", enable_speculation=False)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({"prefill": 1, "decode": 1}, [None, "small"]), ({"workers": 2}, ["small", "small"])],
)
def test_only_workers_that_may_decode_load_the_draft_model(flags, expected):
    workers = plan_workers(make_options(speculative_model="small", **flags).for_engine())
    assert [worker.options.scheduler.speculative_model for worker in workers] == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "draft", "name"), [("mamba", "llama", "model"), ("llama", "mamba", "draft model")]
)
def test_recurrent_state_is_refused(target, draft, name):
    with pytest.raises(EkidenError, match=f"The {name} has recurrent state"):
        LLM(tiny_models.cached(target), speculative_model=tiny_models.cached(draft), device="cpu")


@pytest.mark.slow
def test_split_processes_give_the_same_answers_with_a_draft_model(default_folder):
    prompts = ["The relay race began at dawn beside the old harbour, where twelve teams waited"] * 2
    params = [SamplingParams(temperature=t, seed=1, max_tokens=40, logprobs=1) for t in (0, 0.8)]
    split = {"prefill": 1, "decode": 1, "min_remote_prefill_tokens": 0}
    answers = []
    for flags in ({"enable_speculation": False}, {"speculative_model": default_folder, **split}):
        with LLM(default_folder, device="cpu", **flags) as llm:
            answers.append([each.outputs for each in llm.generate(prompts, params, use_tqdm=False)])
    assert answers[0] == answers[1]
