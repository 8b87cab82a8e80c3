"""`plaingrpo diff`: the stages, tolerances, sparse logs, and what other trainers write."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from plaingrpo import UserError, core

import helpers
from diffing import diff, notes, parting, printed
from helpers import lines, run, write_rows

STORED = Path(__file__).with_name("stored")
RECORDS = [{"step": n, "loss": 0.1 * n, "grad_norm": 1 / n, "learning_rate": 1e-6 * n} for n in range(1, 7)]


def foreign(name, records, **files):
    """Another trainer's folder."""
    Path(name).mkdir()
    write_rows(f"{name}/metrics.jsonl", records)
    if "rollouts" in files:
        write_rows(f"{name}/rollouts.jsonl", files["rollouts"])
    if "config" in files:
        Path(name, "config.json").write_text(json.dumps(files["config"]))
    if "final" in files:
        Path(name, "final").mkdir()
        save_file(files["final"], f"{name}/final/model.safetensors")
    return name


def changed(records, step, **values):
    return [record | values if record["step"] == step else record for record in records]


def other_reward(completion_ids, trainer_state, **_):
    return [sum(ids) % 3 + (trainer_state.global_step == 2) for ids in completion_ids]


def one_reward(completion_ids, **_):
    return [sum(ids) % 3 for ids in completion_ids]


# ---------------------------------------------------------------------------- our own runs


def test_each_option_is_named_at_its_update_and_stage(base):
    first = run(base)
    expected = [
        ({"seed": 1}, 1, "prompts"),
        ({"temperature": 0.9}, 1, "samples"),
        ({"reward_weights": [2.0]}, 1, "rewards"),
        ({"scale_rewards": "none"}, 1, "advantages"),
        ({"loss_type": "dr_grpo"}, 1, "loss"),
        ({"lr_scheduler_type": "constant"}, 2, "learning rate"),
        ({"weight_decay": 1e-4}, 1, "weights"),
        ({"adam_beta1": 0.0, "adam_beta2": 0.0}, 2, "weights"),
        ({"num_iterations": 2}, 2, "prompts"),
    ]
    for options, step, stage in expected:
        result = diff(first, run(base, **options))
        assert (result["step"], result["earliest"], result["stage"]) == (step, step, stage)
        assert result["options"].keys() == {f"--{name}" for name in options}
        assert ("points at the optimizer" in " ".join(result["notes"])) == (stage == "weights")


def test_rounding_agrees_unless_the_tolerance_is_0(base):
    first = run(base)
    second = run(base, per_device_train_batch_size=2, gradient_accumulation_steps=4, logging_steps=2)
    result = diff(first, second)
    assert result["ok"] and result["step"] is None and result["stage"] is None
    assert not result["not_compared"] and not result["notes"]
    assert parting(first, second, "--tolerance", 0)
    assert parting(first, first, "--tolerance", 0) is None


def test_functions_from_python_and_changed_files_count_as_options(base):
    first = run(base, reward=one_reward)
    result = diff(first, run(base, reward=other_reward))
    assert (result["step"], result["stage"]) == (3, "rewards")
    assert result["options"]["--reward"] == [["one_reward"], ["other_reward"]]
    moved = shutil.copy(base["train_file"], "moved.jsonl")
    assert not diff(first, run(base, reward=one_reward, train_file=moved))["options"]
    write_rows(base["train_file"], lines(moved)[::-1])
    assert [*diff(first, run(base, reward=one_reward))["options"]] == ["the content of --train_file"]


def test_the_worst_weight_is_shown(base):
    first = run(base)
    second = shutil.copytree(first.path, "second")
    weights = first.weights
    weights["model.norm.weight"][3] += 1e-5
    save_file(weights, "second/final/model.safetensors")
    result = diff(first, second)
    assert (result["step"], result["stage"], result["element"]) == (3, "weights", "model.norm.weight[3]")
    assert result["values"][1] - result["values"][0] == pytest.approx(1e-5)
    assert parting(first, second, "--tolerance", 1e-6) is None
    weights["model.norm.weight"][3] = math.nan
    save_file(weights, "second/final/model.safetensors")
    assert parting(first, second, "--tolerance", 1) == (3, "weights")
    Path("second/final/model.safetensors").write_text("cut")
    with pytest.raises(UserError, match="cannot read the weights in second"):
        diff(first, second)


def test_rounding_that_flips_a_token_is_told_from_other_random_numbers(base, monkeypatch):
    options = base | {"per_device_train_batch_size": 24, "learning_rate": 1e-4}
    first = run(options, dtype="float32")
    second = run(options, dtype="bfloat16")
    assert parting(first, second)[1] == "samples"
    assert "rounding flipped a sampled token" in notes(first, second)
    assert f"--replay {first.path}/rollouts.jsonl" in notes(first, second)
    assert parting(first, run(options, dtype="bfloat16", replay=str(first.path / "rollouts.jsonl"))) is None

    sample = core.sample

    def sample_otherwise(model, prompts, seeds, *rest):
        return sample(model, prompts, [f"other {seed}" for seed in seeds], *rest)

    monkeypatch.setattr(core, "sample", sample_otherwise)
    other = notes(first, run(options, dtype="float32"))
    assert "rounding" not in other and "--replay" in other


def test_a_later_turn_and_a_reply_are_samples(episodes):
    first = run(episodes, max_steps=1)
    result = diff(first, run(episodes, max_steps=1, max_turns=2))
    assert result["stage"] == "samples" and "the prompt of turn 3" in result["element"]


def test_a_shorter_run_differs_only_if_it_is_finished(base):
    longer = run(base, lr_scheduler_type="constant")
    shorter = run(base, lr_scheduler_type="constant", max_steps=2)
    result = diff(shorter, longer)
    assert (result["step"], result["element"], result["values"]) == (3, "the number of updates", [2, 3])
    shutil.rmtree(shorter.path / "final")
    with (shorter.path / "updates.jsonl").open("a") as file:
        file.write('{"step": 3, "mode": "train", "lo')  # it is still being written
    result = diff(shorter, longer)
    assert result["ok"] and f"the updates after 2: only {longer.path} goes on, to 3" in result["not_compared"]


@pytest.mark.parametrize("release", ["run-1", "ed703c2"])
def test_a_run_of_a_release_is_compared_with_todays(release, padding_idx):
    shutil.copytree(STORED / release, ".", dirs_exist_ok=True)
    keep_all = ["--save_steps", 1, "--save_total_limit", 9]
    assert helpers.command("--config", "run/config.json", "--output_dir", "today", *keep_all) == 0
    status, text = printed("run", "today")
    assert status == 0 and "agree through update 3" in text and "compared in 1 update: weights" in text
    assert not [name for name in diff("run", "today")["options"] if name.startswith("--")]
    assert helpers.command("--config", "run/config.json", "--output_dir", "other", "--beta", 0.2) == 0
    assert parting("run", "other") == (2, "loss")


def test_the_means_of_a_run_without_updates_jsonl_are_compared(base):
    options = base | {"max_steps": 4, "num_iterations": 2}
    sparse = run(options, logging_steps=4)
    (sparse.path / "updates.jsonl").unlink()
    assert parting(sparse, run(options)) is None
    result = diff(sparse, run(options, weight_decay=0.1, replay=str(sparse.path / "rollouts.jsonl")))
    assert (result["earliest"], result["step"]) == (1, 4) and "uncertain" in result["notes"][0]


# ---------------------------------------------------------------------------- other trainers


def test_what_both_have_is_compared_and_the_rest_is_listed(base):
    ours = run(base)
    records = [{"step": r["step"], "loss": r["loss"], "lr": 1.0} for r in ours.records()]
    status, text = printed(ours, foreign("theirs", records))
    assert status == 0 and "compared in 3 updates: loss\n" in text
    assert "gradient norm: both runs need grad_norm" in text and "other metrics of theirs: lr" in text
    assert parting(ours, foreign("wrong", changed(records, 2, loss=5))) == (2, "loss")

    shutil.copy(ours.path / "config.json", "theirs")  # a copy does not make it one of ours
    assert diff(ours, "theirs")["tolerance"] == 1e-10
    shutil.copy(ours.path / "rollouts.jsonl", "theirs")
    assert parting(ours, "theirs") is None
    copy = shutil.copytree(ours.path, "copy")  # nor does a stale updates.jsonl hide a new metrics.jsonl
    write_rows("copy/metrics.jsonl", changed(ours.records(), 2, grad_norm=5))
    assert parting(ours, copy) == (2, "gradient norm")


def test_their_rollouts_and_weights_take_part(base):
    ours = run(base)
    groups = [
        {key: group[key] for key in ("step", "completion_ids", "advantages")} for group in ours.rollouts
    ]
    weights = ours.weights | {"value_head.weight": torch.zeros(2)}
    result = diff(ours, foreign("theirs", [], rollouts=groups, final=weights))
    assert result["ok"] and "1 tensor that only one run has, such as value_head" in result["not_compared"]
    groups[3]["advantages"][2] += 0.01
    result = diff(ours, foreign("wrong", [], rollouts=groups))
    assert (result["step"], result["stage"], result["element"]) == (2, "advantages", "group 1, completion 2")
    groups[0]["completion_ids"][0] = "text"
    with pytest.raises(UserError, match=r"bad/rollouts.jsonl: a group of step 0 .* list of token ids"):
        diff(ours, foreign("bad", [], rollouts=groups))


@pytest.mark.parametrize("records", [[], [{"step": 1, "accuracy": 1}], [{"step": 9, "loss": 0.9}]], ids=str)
def test_nothing_in_common_is_never_a_pass(records):
    with pytest.raises(
        UserError, match="nothing in common: a logs loss, grad_norm, learning_rate in steps 1"
    ):
        diff(foreign("a", RECORDS), foreign("b", records))


def test_a_sparse_record_may_be_a_mean_or_the_last_value():
    dense = foreign("dense", RECORDS)
    means = [{"step": 3, "loss": 0.2, "grad_norm": 1 / 3}, {"step": 6, "loss": 0.5, "grad_norm": 1 / 6}]
    assert parting(dense, foreign("means", means)) is None
    assert parting(dense, foreign("last", RECORDS[2::3])) is None
    assert (
        parting("means", foreign("pairs", [{"step": n, "loss": 0.1 * n - 0.05} for n in (2, 4, 6)])) is None
    )
    result = diff(dense, foreign("wrong", changed(means, 6, loss=0.55)))
    assert (result["earliest"], result["step"], result["stage"]) == (4, 6, "loss")
    assert "uncertain, since the logs are sparse" in result["notes"][0] and "4 to 6" in result["notes"][0]


@pytest.mark.parametrize("value", [math.nan, math.inf, None, "nan"])
def test_a_loss_that_is_no_number_differs(value):
    assert parting(foreign("a", RECORDS), foreign("b", changed(RECORDS, 4, loss=value))) == (4, "loss")
    assert "no finite number in b" in printed("a", "b")[1]


def test_an_option_that_was_saved_as_text_is_shown_in_quotes():
    number = foreign("number", RECORDS, config={"beta": 0.04})
    text = foreign("text", RECORDS, config={"beta": "0.04"})
    assert '--beta: 0.04 and "0.04"' in printed(number, text)[1]


@pytest.mark.parametrize(
    ("config", "passes", "fails"),
    [({"dtype": "float64"}, 1e-11, 1e-9), ({}, 1e-4, 1e-3), ({"dtype": "torch.bfloat16"}, 1e-2, 1e-1)],
)
def test_the_tolerance_follows_the_coarser_run(config, passes, fails):
    exact = foreign("exact", RECORDS, config={"dtype": "float64"})
    assert parting(exact, foreign("near", changed(RECORDS, 1, grad_norm=1 + passes), config=config)) is None
    far = foreign("far", changed(RECORDS, 1, grad_norm=1 + fails), config=config)
    assert parting(exact, far) == (1, "gradient norm")
    assert parting(exact, far, "--tolerance", 2 * fails) is None
    rate = foreign("rate", changed(RECORDS, 1, learning_rate=1.001e-6), config=config)
    assert parting(exact, rate) == (1, "learning rate")


def test_the_tolerance_widens_for_slow_growth_but_not_for_a_jump():
    def norms(name, gap):
        return foreign(name, [{"step": n, "grad_norm": 1 + gap(n)} for n in range(1, 71)])

    still = norms("still", lambda n: 0)
    assert "grew slowly" in notes(still, norms("slow", lambda n: 1e-7 * 1.2**n))
    assert parting(still, "slow") is None
    assert parting(still, "slow", "--tolerance", 2e-4) == (42, "gradient norm")
    assert parting(still, norms("jump", lambda n: 1e-3 if n >= 60 else 1e-7)) == (60, "gradient norm")
    assert parting(still, norms("early", lambda n: 3e-5 * n)) == (7, "gradient norm")


def test_metrics_as_trainers_really_write_them():
    written = [{"step": 0, "eval_loss": 3.0, "loss": None}, {"step": 2, "mode": "eval", "loss": 7.0}]
    for record in reversed(RECORDS):  # a line for each metric, with numbers as text
        written += [
            {"step": float(record["step"]), name: str(x)} for name, x in record.items() if name != "step"
        ]
    text = "\r\n\r\n".join(map(json.dumps, [*written, {"step": 6, "train_loss": 0.35}]))
    Path(foreign("b", []), "metrics.jsonl").write_text(text, encoding="utf-16", newline="")
    status, text = printed(foreign("a", RECORDS), "b", "--tolerance", 0)
    assert status == 0 and "compared in 6 updates: loss, gradient norm, learning rate" in text


def test_the_empty_cells_of_an_evaluations_row_are_no_nan():
    table = [{"step": 1, "loss": None, "eval_loss": 3.0}, {"step": 2, "loss": 0.2, "eval_loss": None}]
    assert parting(foreign("a", RECORDS), foreign("table", table)) is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"loss": 1}, 'it needs a "step"'),
        ({"step": 0, "loss": 1}, "start at 1"),
        ({"step": 1.5, "loss": 1}, "whole number"),
        ({"step": True, "loss": 1}, "step must be a number"),
        ({"step": 7, "loss": "0,5"}, "loss must be a number, not '0,5'"),
        ({"step": 7, "loss": [1]}, "loss must be a number"),
        ({"step": 7, "mode": "validation", "loss": 1}, 'mode must be "train" or "eval"'),
        ({"step": 2, "loss": 1}, "step 2 has a second loss"),
    ],
)
def test_an_unclear_line_is_named(record, message):
    with pytest.raises(UserError, match=f"b/metrics.jsonl, line 7: .*{message}"):
        diff(foreign("a", RECORDS), foreign("b", [*RECORDS, record]))


def test_mistakes_in_the_command_are_named():
    foreign("a", RECORDS)
    foreign("half", RECORDS, config={"dtype": "half"})
    mistakes = {
        ("a", "nowhere"): "there is no folder nowhere",
        ("a", "a/metrics.jsonl"): "no run folder: .* such as a$",
        ("a", "."): "no run folder: .* such as a$",
        ("a", "half"): "dtype must be one of",
        ("a", "a", "--tolerance", "-1"): "from 0 up",
        ("a", "a", "--tolerance", "nan"): "from 0 up",
    }
    for words, message in mistakes.items():
        with pytest.raises(UserError, match=message):
            printed(*words)


@pytest.mark.slow
def test_the_exit_statuses():
    foreign("a", RECORDS)
    foreign("b", changed(RECORDS, 2, loss=1))
    for other, status in {"a": 0, "b": 1, "c": 2}.items():
        done = helpers.python("-m", "plaingrpo.diff", "a", other)
        assert done.returncode == status and "Traceback" not in done.stderr
