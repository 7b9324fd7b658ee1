"""The checks of `python -m benchmarks.gpu`, made small enough for the interpreter."""

import pytest

from ekiden.protocol.requests import Sampling
from ekiden.protocol.steps import Copy, Draw, Slice, Step, Table
from tests.support import tiny_models
from tests.support.passes import Rig, random_tokens

LENGTH = 23  # past a block, a window and the longest slice that a graph takes
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
HYBRID = SMALL | {"layer_types": ["linear_attention", "full_attention"]}
MODELS = {
    "llama": SMALL,
    "gemma3_text": SMALL | {"layer_types": ["sliding_attention", "full_attention"]},
    "granitemoehybrid": HYBRID | {"mamba_n_heads": 2, "mamba_d_head": 64, "intermediate_size": 32},
    "qwen3_5_text": HYBRID | {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    "mamba": {"num_hidden_layers": 1},
}


@pytest.fixture
def command():
    from benchmarks import gpu

    return gpu


def folder(family, **more):
    return tiny_models.cached(family, **MODELS[family], **more)


@pytest.mark.parametrize("family", MODELS)
def test_scores_match_transformers_alone_and_across_a_hand_off_either_way(command, family):
    command.check_float32(folder(family), LENGTH)


def test_bfloat16_is_about_as_exact_as_in_transformers(command):
    command.check_bfloat16(folder("granitemoehybrid", dtype="bfloat16"), LENGTH)


def test_a_seed_gives_the_same_token_as_on_the_cpu(command):
    assert command.check_sampling(200, 1000).startswith("200 of 200")


def test_a_split_server_hands_off_between_device_pools(command, tmp_path):
    command.check_serving(command.save(tmp_path, "qwen3_5_text", **MODELS["qwen3_5_text"]), LENGTH)


def test_a_missed_goal_for_speed_fails_and_says_the_figures(command, tmp_path):
    config = SMALL | {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    with pytest.raises(AssertionError, match=r"decode \d.* 0% of 3,000 GB/s .*prefill"):
        command.check_speed(tmp_path, 3e12, config | {"vocab_size": 64}, prompt=17, steps=1)


def test_the_command_reports_each_check_and_fails_with_any(command, monkeypatch, capsys):
    monkeypatch.setattr(command, "save", lambda *_, **__: folder("mamba"))
    monkeypatch.setattr(command, "TOLERANCE", 0)
    assert command.main(["--only", "mamba plain", "--tokens", "8"]) == 1
    assert "FAIL  mamba plain float32: GPU " in capsys.readouterr().out


def test_drafts_and_copies_after_a_rehearsal_give_what_the_cpu_gives():
    def run(rig):
        sequence = rig.sequence(random_tokens(3))
        tables = sequence.next_slice(3).tables
        (block,), spare = tables[0].blocks, rig.take(0)
        draw = Draw(Sampling(seed=3, top_k=50), 0, sequence.tokens, ())
        step = Step((Slice(sequence.tokens, 0, tables, draw),), after=(Copy(0, block, spare),))
        first = rig.runner.run(step)[0].token
        draw = Draw(Sampling(seed=3, logit_bias=((7, 100.0),)), 0, sequence.tokens, (first,), (), 3)
        tables = (Table(0, (spare,)),)
        (result,) = rig.runner.run(Step((Slice((first, 7, 8, 7), 3, tables, draw),)))
        assert result.further == ((7, None),)
        greedy = Draw(Sampling(temperature=0), 0, (), ())
        return first, rig.runner.run(Step((Slice((7,), 5, tables, greedy),)))

    gpu = Rig(folder("llama"), device="cuda")
    gpu.runner._device.rehearse(gpu.runner._model, 17)
    assert run(gpu) == run(Rig(folder("llama")))
