"""What a run says to expect, its verdict, and its best checkpoint."""

import json
import random
import re
import statistics

import pytest
import torch

from plaingrpo import UserError
from plaingrpo.checkpoints.model_folders import newest_state
from plaingrpo.command import read_flags
from plaingrpo.diff.__main__ import main as diff_command
from plaingrpo.grpo import Config
from plaingrpo.journal import load_checkpoint
from plaingrpo.models import load
from plaingrpo.run_folder.outcome import verdict

import helpers
from helpers import ROOT, Folder, run, write_rows


@pytest.fixture
def evaluating(base):
    rows = [{"question": f"{'c' * n}{n}?", "answer": str(n)} for n in range(1, 9)]
    return base | {"eval_file": write_rows("held.jsonl", rows), "output_dir": "out"}


def row_means(folder, step):
    groups = [x for x in folder.rollouts if (x["mode"], x["step"]) == ("eval", step)]
    return [statistics.mean(group["rewards"]) for group in groups]


def test_the_standard_error_is_over_rows(evaluating):
    done = run(evaluating, per_device_eval_batch_size=12)
    for record in done.records("eval"):
        means = row_means(done, record["step"])
        assert record["eval_reward_stderr"] == pytest.approx(statistics.stdev(means) / len(means) ** 0.5)


def test_the_summary_and_the_report_give_the_change_paired_by_row(evaluating, capsys, report):
    done = run(evaluating)
    changes = [after - before for before, after in zip(row_means(done, 0), row_means(done, 3), strict=True)]
    mean = statistics.mean(changes)
    margin = 2.365 * statistics.stdev(changes) / 8**0.5  # Student's t at 7 degrees of freedom
    for text in (capsys.readouterr().out, (done.path / "report.html").read_text("utf-8")):
        [line] = re.findall("Verdict: .*", text)
        shown = [float(x) for x in re.findall(r"[-+]\d+\.\d+", line)]
        assert shown == pytest.approx([mean, mean - margin, mean + margin], abs=0.003)
        assert "ccc3?" in text


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ([0.5, 0.25, 0.5, 0, 0.75, 0.25, 0.5, 0], "better"),
        ([-0.5, -0.25, -0.5, 0, -0.75, -0.25, -0.5, 0], "worse"),
        ([0.5, -0.25, 0.5, 0, -0.75, 0.25, 0.5, 0], "too close"),
        ([0] * 50, "too close"),
        ([1] * 4 + [0] * 60, "too close"),  # four coins fall alike one time in eight
        ([1, 1], "too close"),
        ([], "too close"),
    ],
)
def test_the_verdicts_word(changes, word):
    assert verdict(changes).startswith(word)


@pytest.mark.parametrize(
    ("rows", "samples", "rate"), [(6, 4, 0.5), (20, 1, 0.3), (80, 4, 0.02), (80, 4, 0.4)]
)
def test_chance_alone_is_called_better_no_more_often_than_the_interval_allows(rows, samples, rate):
    rng = random.Random(0)

    def mean_reward():
        return sum(rng.random() < rate for _ in range(samples)) / samples

    tries = 2000
    words = [verdict([mean_reward() - mean_reward() for _ in range(rows)]) for _ in range(tries)]
    allowed = 0.025 * tries
    assert sum(word.startswith("better") for word in words) <= allowed + 3 * allowed**0.5


@pytest.mark.parametrize("evaluates_on_training_rows", [False, True])
def test_with_nothing_held_out_it_says_how_to_find_out(base, capsys, evaluates_on_training_rows):
    run(base, eval_file=base["train_file"] if evaluates_on_training_rows else None)
    out = capsys.readouterr().out
    assert "--eval_holdout" in out
    assert "Verdict" not in out


def test_it_says_early_what_to_expect(evaluating, capsys):
    first = run(evaluating).records("eval")[0]
    early = capsys.readouterr().out.partition("step    2")[0]
    assert "cpu, in float64" in early
    assert "minutes" in early
    assert f"{first['eval_completions/clipped_ratio']:.0%} of the evaluated answers" in early
    assert f"{first['eval_frac_reward_zero_std']:.0%} of the groups tie" in early


@pytest.mark.parametrize(
    ("driver", "device", "says"), [("x", None, True), ("x", "cpu", False), (None, None, False)]
)
def test_a_gpu_that_torch_cannot_use_is_named(base, capsys, monkeypatch, driver, device, says):
    monkeypatch.setattr("shutil.which", lambda name: driver)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    run(base, device=device, max_steps=1)
    assert ("cannot use it" in capsys.readouterr().out) == says


@pytest.fixture
def peaking(evaluating):
    """A run whose metrics `peak` and `its_loss` are highest after update 2, and lowest after update 5."""
    with open("peak.py", "w", encoding="utf-8") as file:
        file.write(
            "def by_step(completions, trainer_state, log_metric, **_):\n"
            "    for name in ('peak', 'its_loss'):\n"
            "        log_metric(name, [9, 1, 5, 4, 5, 0, 2][trainer_state.global_step])\n"
            "    return [len(set(str(x))) for x in completions]\n"
        )
    changes = {"reward": ["peak.py:by_step"], "max_steps": 6, "eval_steps": 1, "save_total_limit": 1}
    return evaluating | changes | {"load_best_model_at_end": True, "metric_for_best_model": "peak"}


def assert_final_is(step, kept):
    assert sorted(path.name for path in Folder("out").path.glob("checkpoint-*")) == kept
    final = load("out/final", "float64").model.state_dict()
    helpers.close(final, load_checkpoint(f"out/checkpoint-{step}").model.state_dict(), 0)
    assert newest_state(Folder("out").path).name == "final"


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({}, 2),
        ({"metric_for_best_model": "eval_its_loss"}, 5),
        ({"metric_for_best_model": "its_loss", "greater_is_better": True}, 2),
        ({"greater_is_better": False, "lora_r": 2}, 5),
    ],
)
def test_the_best_checkpoint_is_kept_and_becomes_final(peaking, capsys, options, step):
    run(peaking | options)
    assert "flatters" in capsys.readouterr().out
    if "lora_r" in options:
        saved = load_checkpoint(f"out/checkpoint-{step}").model.state_dict()
        helpers.close(load("out/adapter", "float64").model.state_dict(), saved, 0)
    else:
        assert_final_is(step, [f"checkpoint-{step}", "checkpoint-6"])


def test_diff_does_not_take_the_best_model_for_the_last(peaking):
    run(peaking)
    run(peaking, load_best_model_at_end=False, metric_for_best_model=None, output_dir="plain")
    assert diff_command(["out", "plain"]) == 0


def test_the_best_checkpoint_outlives_a_resume(peaking):
    run(peaking, max_steps=3)
    run({"resume": True, "output_dir": "out", "max_steps": 6})
    assert_final_is(2, ["checkpoint-2", "checkpoint-6"])


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_the_best_checkpoint_on_two_ranks(peaking, fsdp):
    if fsdp:
        helpers.require_fsdp()
    helpers.run_on_ranks(2, peaking, fsdp=fsdp, per_device_train_batch_size=4)
    assert_final_is(2, ["checkpoint-2", "checkpoint-6"])


def test_by_default_the_reward_chooses(evaluating, report):
    done = run(evaluating, load_best_model_at_end=True, eval_steps=1)
    best = max(done.records("eval")[1:], key=lambda record: record["eval_reward"])
    assert f"from update {best['step']}" in (done.path / "report.html").read_text("utf-8")


def test_a_best_checkpoint_that_cannot_be_chosen_is_refused_before_training(peaking):
    with pytest.raises(UserError, match="--eval_holdout"):
        run(peaking, eval_file=None, eval_steps=None)
    with pytest.raises(UserError, match=r"accuracy.*eval_peak"):
        run(peaking, metric_for_best_model="accuracy")
    assert not Folder("out").records("train")


def test_the_recipe_for_ones_own_data_holds_rows_out_and_ends_in_a_verdict(model, capsys):
    rows = write_rows("own.jsonl", [{"question": f"{n}?", "answer": str(n % 10)} for n in range(40)])
    words = ["--config", str(ROOT / "examples/own-data.yaml"), "--train_file", rows, "--model", str(model)]
    assert read_flags(Config, words).reward is None
    assert helpers.command(*words, "--max_steps", "1", "--output_dir", "out") == 0
    assert "Verdict" in capsys.readouterr().out
    assert json.loads(Folder("out").path.joinpath("config.json").read_bytes())["inputs"]["is_held_out"]
