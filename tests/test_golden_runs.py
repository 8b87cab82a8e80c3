"""The golden runs: their pinned numbers, and the faults that `diff` finds with them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plaingrpo import core
from plaingrpo.audit import export
from plaingrpo.grpo import Policy

import helpers
import toy_trainer
from diffing import diff, notes, parting
from helpers import Folder, close, lines

PINS = Path(__file__).parent / "stored/golden-runs-1"  # what the release ed703c2 made of each start/
NAMES = ["defaults", "paper", "episodes"]
FLOAT32 = pytest.param("float32", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def golden(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plaingrpo.report.one_run.write_or_warn", lambda folder: None)
        torch.set_num_threads(1)
        export(folder)
    return folder / "runs"


def again(run, output="again", **changes):
    """A new run from a run's config.json."""
    flags = helpers.flags(changes | {"output_dir": output})
    assert helpers.command("--config", run / "config.json", *flags) == 0
    return Path(output)


def sampled_ids(group):
    later = group.get("later_turns") or [[] for _ in group["completion_ids"]]
    pairs = zip(group["completion_ids"], later, strict=True)
    return {
        "prompt_ids": group["prompt_ids"],
        "turns": [[ids, *(t["ids"] for t in rest)] for ids, rest in pairs],
    }


def assert_pinned(run):
    assert [*map(sampled_ids, Folder(run).rollouts)] == lines(PINS / f"{run.name}.jsonl")
    close(Folder(run).weights, load_file(PINS / f"{run.name}.safetensors"), 1e-11)


@pytest.mark.parametrize("name", NAMES)
def test_the_sampled_ids_and_final_weights_have_not_changed(golden, name):
    assert_pinned(golden / name)


@pytest.mark.slow
def test_the_command_writes_the_same_runs_with_the_plainest_cpu_instructions(golden):
    plainest = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    done = helpers.python("-m", "plaingrpo.audit", "export", "made & kept", **plainest)
    assert done.returncode == 0, done.stderr
    for name in [*NAMES, "hard"]:
        run = Path("made & kept/runs", name).absolute()
        assert parting(golden / name, run, "--tolerance", 1e-12) is None
        for start in (golden / name).glob("start/**/*.safetensors"):
            assert (run / start.relative_to(golden / name)).read_bytes() == start.read_bytes()
        assert json.loads((run / "config.json").read_text("utf-8"))["model"] == str(run / "start")


def test_they_log_every_update_and_reach_the_branches_that_they_are_for(golden):
    defaults, paper, episodes = (Folder(golden / name) for name in NAMES)
    for run in (defaults, paper, episodes):
        assert run.series("step") == list(range(1, 21))
    assert min(defaults.series("grad_norm")) < 1 < max(defaults.series("grad_norm"))  # clipped, and not
    assert max(defaults.series("frac_reward_zero_std")) > 0
    assert min(max(paper.series(name)) for name in ("kl", "clip_ratio/low_mean", "clip_ratio/high_mean")) > 0
    assert {len(turns) for group in episodes.rollouts for turns in sampled_ids(group)["turns"]} == {1, 2, 3}


def test_the_hard_run_has_its_hard_inputs_from_the_first_update(golden):
    first = [group for group in Folder(golden / "hard").rollouts if group["step"] == 0]
    assert json.loads((golden / "hard/config.json").read_text("utf-8"))["temperature"] != 1
    assert any(0 in group["prompt_ids"] for group in first)  # the stop token
    assert any(None in group["rewards"] for group in first)
    assert len({len(group["prompt_ids"]) for group in first}) > 1
    lengths = [len(ids) for group in first for ids in group["completion_ids"]]
    assert sum(lengths[:8]) != sum(lengths[8:])  # of the two micro-batches


def test_the_models_config_leaves_nothing_to_a_default(golden):
    config = json.loads((golden / "hard/start/config.json").read_text("utf-8"))
    assert config.keys() >= {
        "head_dim",
        "rms_norm_eps",
        "rope_theta",
        "max_position_embeddings",
        "hidden_act",
    }


def test_a_run_with_an_adapter_opens_where_it_was_copied_to(golden):
    shutil.copytree(
        golden / "episodes", "moved", ignore=shutil.ignore_patterns("final", "adapter", "checkpoint-20")
    )
    resumed = helpers.run({"output_dir": "moved", "resume": True})
    close(resumed.weights, Folder(golden / "episodes").weights)
    assert json.loads(Path("moved/config.json").read_text("utf-8"))["env"].startswith(
        str(Path("moved").absolute())
    )


def test_every_precision_holds_the_starting_weights_exactly(golden):
    for weight in load_file(golden / "defaults/start/model.safetensors").values():
        assert weight.dtype == torch.float64
        assert torch.equal(weight.bfloat16().double(), weight)


def test_the_stored_adapter_is_the_one_that_the_run_started_with(golden):
    run = golden / "episodes"
    replayed = again(run, model=run / "start/adapter", seed=1, replay=run / "rollouts.jsonl")
    assert parting(run, replayed, "--tolerance", 0) is None


# ---------------------------------------------------------------------------- planted faults

# The update and stage at which each first acts. Any betas give the same step until the gradient changes.
# In `paper` the first rate is 0, so two gradients are equal, and the policy first leaves π_old in update 4.
FAULTS = [
    ("wrong betas", "defaults", 2, "weights"),
    ("wrong betas", "episodes", 2, "weights"),
    ("wrong betas", "paper", 3, "weights"),
    ("no bias correction", "defaults", 1, "weights"),
    ("no bias correction", "episodes", 1, "weights"),
    ("no bias correction", "paper", 2, "weights"),
    *(("the schedule is off by one", name, 1, "learning rate") for name in NAMES),
    *(("the gradient is not cleared", name, 2, "gradient norm") for name in NAMES),
    ("π_old is recomputed", "paper", 4, "loss"),
    ("the reference moves", "paper", toy_trainer.REFERENCE_MOVES_AFTER + 1, "loss"),
]


def without_weights(run):
    Path("bare").mkdir()
    return Path(shutil.copy(run / "metrics.jsonl", "bare")).parent


@pytest.mark.parametrize("dtype", ["float64", FLOAT32])
@pytest.mark.parametrize(("fault", "name", "step", "stage"), FAULTS)
def test_a_fault_in_another_trainer_is_caught_where_it_first_acts(golden, fault, name, step, stage, dtype):
    is_faint = (fault, dtype) == ("wrong betas", "float32")  # in the logs, it starts near the rounding
    run = toy_trainer.train(golden / name, "toy", fault, dtype, updates=20 if is_faint else step + 1)
    assert parting(golden / name, run) == (step, stage)
    bare = without_weights(run)
    if is_faint:
        assert diff(golden / name, bare)["step"] > step
        assert "points at the optimizer" in notes(golden / name, bare)
    elif stage == "weights":  # the logs show it one update later
        assert diff(golden / name, bare)["step"] == step + 1
        assert "points at the optimizer" in notes(golden / name, bare)
    else:
        assert parting(golden / name, bare) == (step, stage)


def plant(fault, monkeypatch):
    """In our own loop. Returns the options that it needs."""
    rate = Policy.learning_rate
    update = core.take_step
    batch_loss = Policy.batch_loss
    steps = []

    def update_uncorrected(optimizer, rate):
        steps.append(rate)
        update(optimizer, rate * toy_trainer.undo_bias_correction(len(steps)))

    def forgetful_loss(policy, logps, batch):
        return batch_loss(policy, logps, replace(batch, old_logps=logps.detach()))

    if fault == "no bias correction":
        monkeypatch.setattr(core, "take_step", update_uncorrected)
    if fault == "the schedule is off by one":
        monkeypatch.setattr(
            Policy, "learning_rate", lambda policy, step, steps: rate(policy, step + 1, steps)
        )
    if fault == "the gradient is not cleared":
        monkeypatch.setattr(torch.optim.AdamW, "zero_grad", lambda *_, **__: None)
    if fault == "π_old is recomputed":
        monkeypatch.setattr(Policy, "batch_loss", forgetful_loss)
    if fault == "the reference moves":
        return {"sync_ref_model": True, "ref_model_sync_steps": toy_trainer.REFERENCE_MOVES_AFTER}
    return {"adam_beta2": 0.95} if fault == "wrong betas" else {}


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "name", "step", "stage"), FAULTS)
def test_a_fault_in_our_own_loop_is_caught_without_checkpoints(golden, fault, name, step, stage, monkeypatch):
    run = again(golden / name, save_steps=20, logging_steps=10, **plant(fault, monkeypatch))
    if (fault, name) == ("wrong betas", "paper"):  # update 4 samples nothing, so only its loss can show it
        assert parting(golden / name, run) == (step + 1, "loss")
    else:
        assert parting(golden / name, run) == (step, stage)
    assert stage != "weights" or "points at the optimizer" in notes(golden / name, run)


# ---------------------------------------------------------------------------- clean pairs


@pytest.mark.parametrize("dtype", ["float64", FLOAT32])
@pytest.mark.parametrize("name", NAMES)
def test_a_clean_trainer_raises_no_alarm(golden, name, dtype):
    run = toy_trainer.train(golden / name, "toy", dtype=dtype)
    result = diff(golden / name, run)
    assert result["ok"]
    assert result["updates"] == 20
    lacking = [words.partition(":")[0] for words in result["not_compared"]]
    assert lacking == ["prompts", "samples", "rewards", "advantages"]
    assert (result["tolerance"] == 1e-10) == (dtype == "float64")
    assert parting(without_weights(run), golden / name) is None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", NAMES)
def test_rounding_alone_raises_no_alarm(golden, name, dtype):
    run = again(golden / name, "first", dtype=dtype, seed=7, save_steps=5)
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
    others = [again(run, "split", **split), again(run, "fast", kernels="fast")]
    others.append(again(run, "replayed", replay=run / "rollouts.jsonl", dtype="float64"))
    flags = ["--config", run / "config.json", "--per_device_train_batch_size", 8, "--output_dir", "ranks"]
    assert [*map(helpers.finish, helpers.start_ranks(2, helpers.command, *flags))] == [0, 0]
    for other in [*others, "ranks"]:
        result = diff(run, other)
        assert result["ok"], result
        assert result["updates"] == 20, result
        assert not result["not_compared"], result
