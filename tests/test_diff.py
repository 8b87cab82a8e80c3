"""`plaingrpo diff`: the stages, tolerances, sparse logs, and what other trainers write."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from plaingrpo import UserError
from plaingrpo.grpo import Config, train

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
        Path(name, "config.json").write_text(json.dumps(files["config"]), "utf-8")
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
    assert (result["ok"], result["step"], result["stage"]) == (True, None, None)
    assert result["not_compared"] == result["notes"] == []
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
    assert parting(first, second, "--tolerance", 1e-5) is None
    weights["model.norm.weight"][3] = math.nan
    save_file(weights, "second/final/model.safetensors")
    assert parting(first, second, "--tolerance", 1) == (3, "weights")
    Path("second/final/model.safetensors").write_text("cut", "utf-8")
    with pytest.raises(UserError, match="cannot read"):
        diff(first, second)


def test_where_rounding_flips_a_token_a_replay_compares_the_rest(base):
    options = base | {"per_device_train_batch_size": 24, "learning_rate": 1e-4}
    first = run(options, dtype="float32")
    second = run(options, dtype="bfloat16")
    assert parting(first, second)[1] == "samples"
    assert f"--replay {first.path}/rollouts.jsonl" in notes(first, second)
    assert parting(first, run(options, dtype="bfloat16", replay=str(first.path / "rollouts.jsonl"))) is None


def test_a_later_turn_and_a_reply_are_samples(episodes):
    first = run(episodes, max_steps=1)
    result = diff(first, run(episodes, max_steps=1, max_turns=2))
    assert result["stage"] == "samples"
    assert "turn 3" in result["element"]


def test_a_shorter_run_differs_whether_it_has_finished_or_crashed(base):
    longer = run(base, lr_scheduler_type="constant")
    shorter = run(base, lr_scheduler_type="constant", max_steps=2)
    result = diff(shorter, longer)
    assert (result["step"], result["values"], result["notes"]) == (3, [2, 3], [])
    shutil.rmtree(shorter.path / "final")
    with (shorter.path / "updates.jsonl").open("a", encoding="utf-8") as file:
        file.write('{"step": 3, "mode": "train", "lo')  # it is still being written
    assert diff(shorter, longer)["values"] == [2, 3]
    assert diff(longer, foreign("crashed", longer.records()[:1]))["values"] == [3, 1]


def test_a_sparse_log_may_end_before_the_final_weights(base):
    ours = run(base)
    assert diff(ours, foreign("theirs", ours.records()[1:2], final=ours.weights))["updates"] == 3
    assert parting(ours, "theirs") is None
    assert parting(ours, foreign("unsaved", ours.records()[1:2]))


def test_the_old_final_of_a_run_that_went_on_is_left_out(base):
    options = base | {"lr_scheduler_type": "constant"}
    stopped = run(options, max_steps=1).path
    records = train(Config(resume=True, output_dir=stopped, max_steps=9))
    next(record for record in records if record["step"] == 3)
    records.close()
    (stopped / "final-outdated").rename(stopped / "final")  # where a stored run may have it
    assert parting(stopped, run(options)) is None


# The default rate moves a weight by little more than float32 rounds it.
SLOW = {"dtype": "float32", "learning_rate": 1e-6, "max_steps": 6}


@pytest.mark.parametrize("has_start", [True, False])
def test_weights_are_judged_by_their_move_at_the_default_rate(base, has_start):
    options = base | SLOW | {"model": str(shutil.copytree(base["model"], "model"))}
    first = run(options)
    options["replay"] = str(first.path / "rollouts.jsonl")
    exact = run(options, dtype="float64")
    other_betas = run(options, adam_beta1=0.8)
    if not has_start:
        shutil.rmtree("model")
    assert parting(first, exact) is None
    assert parting(first, other_betas) == (6, "weights")
    assert diff(first, other_betas)["options"].keys() == {"--replay", "--adam_beta1"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_that_never_moved_are_a_whole_move_away(base, dtype):
    ours = run(base | SLOW)
    start = load_file(Path(base["model"], "model.safetensors"))
    untrained = {name: weight.to(dtype) for name, weight in start.items()}
    result = diff(ours, foreign("theirs", ours.records(), config={"dtype": "bfloat16"}, final=untrained))
    assert result["stage"] == "weights"
    assert result["gap"] > 0.9


def test_weights_whose_move_is_unknown_are_not_judged():
    records = [{"step": 1, "loss": 0.1}]
    foreign("a", records, final={"w": torch.ones(2)})
    foreign("b", records, final={"w": torch.ones(2) + 1e-3})
    assert parting("a", "a") is None
    with pytest.raises(UserError, match="log learning_rate"):
        diff("a", "b")
    Path("a/checkpoint-0").mkdir()
    save_file({"w": torch.zeros(2)}, "a/checkpoint-0/model.safetensors")
    assert diff("a", "b")["gap"] == pytest.approx(1e-3, rel=0.01)


@pytest.mark.parametrize("release", ["run-1", "ed703c2"])
def test_a_run_of_a_release_is_compared_with_todays(release, padding_idx):
    shutil.copytree(STORED / release, ".", dirs_exist_ok=True)
    keep_all = ["--save_steps", 1, "--save_total_limit", 9]
    assert helpers.command("--config", "run/config.json", "--output_dir", "today", *keep_all) == 0
    result = diff("run", "today")
    assert (result["step"], result["values"]) == (4, [3, 4])  # it was stopped one update before its end
    assert not [name for name in result["options"] if name.startswith("--")]
    assert helpers.command("--config", "run/config.json", "--output_dir", "other", "--beta", 0.2) == 0
    assert parting("run", "other") == (2, "loss")


def test_the_means_of_a_run_without_updates_jsonl_are_compared(base):
    options = base | {"max_steps": 4, "num_iterations": 2}
    sparse = run(options, logging_steps=4)
    (sparse.path / "updates.jsonl").unlink()
    assert parting(sparse, run(options)) is None
    result = diff(sparse, run(options, weight_decay=0.1, replay=str(sparse.path / "rollouts.jsonl")))
    assert (result["earliest"], result["step"]) == (1, 4)
    assert "uncertain" in result["notes"][0]


# ---------------------------------------------------------------------------- other trainers


def test_what_both_have_is_compared_and_the_rest_is_listed(base):
    ours = run(base)
    records = [{"step": r["step"], "loss": r["loss"], "lr": 1.0} for r in ours.records()]
    status, text = printed(ours, foreign("theirs", records))
    assert status == 0
    assert all(words in text for words in ("3 updates: loss", "need grad_norm", "need learning_rate"))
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
    assert parting(ours, foreign("theirs", [], rollouts=groups, final=weights)) is None
    groups[3]["advantages"][2] += 0.01
    result = diff(ours, foreign("wrong", [], rollouts=groups))
    assert (result["step"], result["stage"], result["element"]) == (2, "advantages", "group 1, completion 2")
    groups[0]["completion_ids"][0] = "text"
    with pytest.raises(UserError, match=r"bad/rollouts.jsonl.* step 0.* lists"):
        diff(ours, foreign("bad", [], rollouts=groups))


@pytest.mark.parametrize(
    "records",
    [
        [],
        [{"step": 1, "accuracy": 1}],
        [{"step": 9, "loss": 0.9}],
        [{"step": r["step"], "learning_rate": r["learning_rate"], "train/loss": 9} for r in RECORDS],
        [RECORDS[0], {"step": 6, "learning_rate": RECORDS[-1]["learning_rate"]}],
    ],
    ids=["nothing", "another metric", "another step", "the rate", "the rate at the end"],
)
def test_little_in_common_is_never_a_pass(records):
    with pytest.raises(UserError, match="too little in common"):
        diff(foreign("a", RECORDS), foreign("b", records))


@pytest.mark.parametrize("renamed", [slice(1), slice(1, None), slice(None)], ids=str)
def test_a_tensor_under_another_name_is_never_a_pass(base, renamed):
    ours = run(base)
    weights = ours.weights
    for name in list(weights)[renamed]:
        weights[f"policy.{name}"] = weights.pop(name)
    theirs = foreign("theirs", ours.records(), final=weights)
    for pair in [(ours, theirs), (theirs, ours)]:
        with pytest.raises(UserError, match="cannot be compared"):
            diff(*pair)


@pytest.mark.parametrize("saved", ["final/model", "adapter/adapter_model"])
def test_with_lora_the_adapter_or_the_merged_model_will_do(base, saved):
    ours = run(base, lora_r=2)
    theirs = foreign("theirs", ours.records(), final=load_file(ours.path / f"{saved}.safetensors"))
    assert "1 update: weights" in printed(ours, theirs)[1]


def test_another_loss_is_a_remark_only_beside_equal_gradient_norms_and_weights(base):
    ours = run(base)
    records = [record | {"loss": record["loss"] + 1} for record in ours.records()]
    assert parting(ours, foreign("equal", records, final=ours.weights)) is None
    assert "logged loss" in notes(ours, "equal")

    no_norms = [{"step": record["step"], "loss": record["loss"]} for record in records]
    others = [
        foreign("no weights", records),
        foreign("no norms", no_norms, final=ours.weights),
        foreign("other norm", changed(records, 2, grad_norm=9), final=ours.weights),
        foreign("other weights", records, final=run(base, adam_beta1=0.8).weights),
    ]
    assert [parting(ours, other) for other in others] == 4 * [(1, "loss")]


def test_a_clip_without_torchs_constant_is_named(base, monkeypatch):
    def clip_like_optax(parameters, most, **_):
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient *= min(1, most / norm)
        return norm

    options = base | {"max_grad_norm": 0.01}
    ours = run(options)
    wrong = run(options, adam_beta1=0.8, replay=str(ours.path / "rollouts.jsonl"))
    assert "optax" not in notes(ours, foreign("wrong", wrong.records(), final=wrong.weights))
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", clip_like_optax)
    like_optax = run(options)
    theirs = foreign("theirs", like_optax.records(), final=like_optax.weights)
    assert "optax" in notes(ours, theirs)
    assert parting(ours, theirs, "--tolerance", 2e-4) is None


def test_rewards_in_float32_agree_or_are_named(base):
    def in_thirds(completion_ids, **_):
        return [sum(ids) % 4 / 3 for ids in completion_ids]

    def in_float32(completion_ids, **_):
        return torch.tensor(in_thirds(completion_ids), dtype=torch.float32).tolist()

    ours = run(base, reward=in_thirds)
    rounded = run(base, reward=in_float32)
    assert parting(ours, foreign("silent", rounded.records(), final=rounded.weights)) is None
    theirs = foreign("theirs", rounded.records(), final=rounded.weights, config={"dtype": "float64"})
    assert "computed in float32" in notes(ours, theirs)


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
    assert "4 to 6" in result["notes"][0]


@pytest.mark.parametrize("value", [math.nan, math.inf, None, "nan"])
def test_a_loss_that_is_no_number_differs(value):
    assert parting(foreign("a", RECORDS), foreign("b", changed(RECORDS, 4, loss=value))) == (4, "loss")
    assert "NaN in b" in printed("a", "b")[1]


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
    assert parting(still, norms("slow", lambda n: 1e-7 * 1.2**n)) is None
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
    assert status == 0
    assert text.count("in 6 updates") == 3


def test_the_empty_cells_of_an_evaluations_row_are_no_nan():
    table = [{"step": 1, "loss": None, "eval_loss": 3.0}, {"step": 2, "loss": 0.2, "eval_loss": None}]
    assert parting(foreign("a", RECORDS[:2]), foreign("table", table)) is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"loss": 1}, "needs 'step'"),
        ({"step": 0, "loss": 1}, "start at 1"),
        ({"step": 1.5, "loss": 1}, "whole number"),
        ({"step": True, "loss": 1}, "step must be a number"),
        ({"step": 7, "loss": "0,5"}, "0,5"),
        ({"step": 7, "loss": [1]}, "loss must be a number"),
        ({"step": 7, "mode": "validation", "loss": 1}, "mode must be"),
        ({"step": 2, "loss": 1}, "second loss"),
    ],
)
def test_an_unclear_line_is_named(record, message):
    with pytest.raises(UserError, match=f"b/metrics.jsonl, line 7: .*{message}"):
        diff(foreign("a", RECORDS), foreign("b", [*RECORDS, record]))


def test_mistakes_in_the_command_are_named():
    foreign("a", RECORDS)
    foreign("half", RECORDS, config={"dtype": "half"})
    mistakes = {
        ("a", "nowhere"): "no run folder",
        ("a", "a/metrics.jsonl"): "no run folder",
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
        assert done.returncode == status
        assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_the_page_shows_what_is_printed():
    *_, out = helpers.run_page("regression.md")
    shown = (
        (helpers.ROOT / "docs/regression.md").read_text("utf-8").split("```text\n")[-1].partition("```")[0]
    )
    assert set(shown.splitlines()) - {"  ..."} <= set(out.splitlines())
