"""Whole runs on a tiny model."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plaingrpo import UserError, core, grpo
from plaingrpo.grpo import Config, train
from plaingrpo.journal.metrics import SAMPLER_GAP
from plaingrpo.models import load

import helpers
from helpers import close, run, write_model, write_rows

OFF_POLICY = {"num_iterations": 2, "beta": 0.1, "max_steps": 4}


def replay(base, *groups, **options):
    """One update on these (prompt, completions, rewards)."""
    rows = [dict(zip(("prompt_ids", "completion_ids", "rewards"), group, strict=True)) for group in groups]
    G = len(groups[0][1])
    sizes = {"num_generations": G, "per_device_train_batch_size": G * len(groups), "max_steps": 1}
    return run(base | sizes | {"replay": write_rows("replay.jsonl", rows), "reward": None}, **options)


def start_of(model):
    return {name: x.double() for name, x in load_file(Path(model, "model.safetensors")).items()}


def test_a_seed_repeats_a_run_bit_for_bit(base):
    base |= {"dtype": "float32", "shuffle_dataset": False}
    first = run(base)
    torch.manual_seed(123)  # the global generator plays no part
    first.assert_identical(run(base))
    assert run(base, seed=1).rollouts[0]["completion_ids"] != first.rollouts[0]["completion_ids"]


def test_no_two_samples_share_their_randomness(base):
    rows = write_rows("same.jsonl", [{"prompt": "same"}] * 2)
    model = write_model("endless", files={"generation_config.json": {}})
    groups = run(base, model=model, train_file=rows, learning_rate=0).rollouts
    assert [line["step"] for line in groups] == [0, 0, 1, 1, 2, 2]  # equal texts stay two groups
    assert len({tuple(ids) for line in groups for ids in line["completion_ids"]}) == 24


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "cispo"])
def test_the_split_changes_neither_weights_nor_metrics(base, loss_type):
    base |= OFF_POLICY | {"loss_type": loss_type, "max_grad_norm": 0, "mask_truncated_completions": True}
    whole = run(base, per_device_train_batch_size=12)
    for size in (1, 3):
        split = run(
            base,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=12 // size,
            sampler_batch_size=5,
        )
        split.assert_equal_up_to_rounding(whole)


def test_bnpo_is_the_exception(base):
    group = [1], [[2], [20, 21, 2]], [1, 0]
    options = {"loss_type": "bnpo", "scale_rewards": "none"}
    assert replay(base, group, **options).series("loss") == [pytest.approx(0.25)]
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    assert replay(base, group, **options | split).series("loss") == [pytest.approx(0)]


def test_updates_inside_a_generation_batch_share_its_normaliser(base):
    """Advantages ±0.5 on 1 and 3 tokens. Each of two updates takes one row, and half of the 4 tokens."""
    options = {"per_device_train_batch_size": 1, "steps_per_generation": 2, "scale_rewards": "none"}
    done = replay(base, ([1], [[2], [20, 21, 2]], [1, 0]), **options, max_steps=2, learning_rate=0)
    assert done.series("loss") == pytest.approx([-0.25, 0.75])


@pytest.mark.parametrize("options", [{"num_iterations": 2}, {"steps_per_generation": 2}])
def test_reused_samples_keep_their_old_log_probs(base, options):
    done = run(base, **options, max_steps=2, learning_rate=0.05)
    first, second = done.series("clip_ratio/region_mean")
    assert first == 0 < second and max(done.series(SAMPLER_GAP)) < 1e-10


def test_skipping_tied_groups_changes_no_weight_and_no_metric(base):
    base |= {"reward": [helpers.function("first_prompt_only")], "num_iterations": 2, "max_steps": 6}
    skipping = run(base)
    assert any(skipping.series("frac_reward_zero_std"))
    assert any(skipping.series("grad_norm"))
    skipping.assert_equal_up_to_rounding(run(base, skip_tied_groups=False))


def test_tied_parts_of_a_generation_batch_show_no_sampler_gap(base):
    options = {"per_device_train_batch_size": 4, "steps_per_generation": 4, "shuffle_dataset": False}
    done = run(base, **options, reward=[helpers.function("first_prompt_only")], max_steps=4)
    assert done.series("grad_norm")[0] > 0 and max(done.series(SAMPLER_GAP)) < 1e-10


def test_whole_numbers_serve_as_floats_and_idle_options_are_pointed_out(base, capsys):
    run(base, adam_beta1=0, loss_type="cispo", delta=2, epsilon_high=0.28)
    out = capsys.readouterr().out
    assert "--delta does nothing with --loss_type cispo" in out and "0.28 caps nearly all" in out
    with pytest.raises(UserError, match="main"):
        run(base, explain=True)


def test_a_zero_gradient_still_steps_the_optimizer(base, model):
    done = replay(base, ([1], [[2], [20, 2]], [1, 1]), weight_decay=0.5)
    close(done.weights, {n: x * (1 - 0.005 * (x.dim() > 1)) for n, x in start_of(model).items()}, 1e-15)
    assert done.series("grad_norm") == [0]


def test_one_step_moves_toward_the_better_answer(base, model):
    after = replay(base, ([11], [[20, 2], [30, 2]], [1, 0]), learning_rate=1e-3).path / "final"
    good, bad = (
        [helpers.plain_logps(helpers.open_model(m), [11], ids).sum() for m in (model, after)]
        for ids in ([20, 2], [30, 2])
    )
    assert good[1] > good[0] and bad[1] < bad[0]


def test_gradient_clipping():
    layer = torch.nn.Linear(2, 1)
    layer.weight.grad = torch.tensor([[3.0, 4.0]])
    assert grpo.Policy.of(layer, Config()).clip_gradient() == 5
    close(layer.weight.grad, [[0.6, 0.8]], 1e-6)
    close(layer.bias.grad, [0], 0)


def test_bfloat16_keeps_small_updates(model):
    norm = load(model, "bfloat16").model.norm
    optimizer = grpo.make_optimizer(norm, Config())
    norm.weight.detach().fill_(0.02)
    for _ in range(1000):
        norm.weight.grad = torch.full_like(norm.weight, 0.1)
        core.take_step(optimizer, 1e-6)
    close(norm.weight.detach()[0].double(), 0.019, 2e-6)


def test_bfloat16_trains_float32_weights_and_reports_its_gap(base):
    done = run(base, dtype="bfloat16", beta=0.1)
    assert {x.dtype for x in done.weights.values()} == {torch.float32} and done.series("kl")[0] == 0
    exact = run(base, dtype="float32", beta=0.1)
    assert 1e-5 < abs(done.rollouts[0]["logps"][0][0] - exact.rollouts[0]["logps"][0][0]) < 0.1


@pytest.mark.parametrize("options", [{}, {"lora_r": 2}])
def test_the_twins_change_nothing(base, options, small_limits):
    plain = run(base | options, kernels="plain")
    close(run(base | options).weights, plain.weights, 1e-10)


@pytest.mark.xfail(torch.__version__ < "2.7", reason="1.1e-5 there, as far as bfloat16 is from float32")
def test_in_bfloat16_the_twins_change_only_the_rounding(base, small_limits):
    base |= {"dtype": "bfloat16", "max_steps": 1, "adam_epsilon": 1.0}
    fast = run(base)
    # A replay, since on some CPUs that rounding flips a sampled token.
    plain = run(base, kernels="plain", replay=fast.path / "rollouts.jsonl", train_file=None, reward=None)
    close(fast.weights, plain.weights, 1e-5)
    assert plain.series(SAMPLER_GAP)[0] < 0.05  # the fast sampler's log-probs, against the plain model's


def test_activation_checkpointing_changes_nothing(base):
    run(base, activation_checkpointing=True).assert_equal_up_to_rounding(run(base))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_sampler_follows_the_weights_and_the_temperature(base, dtype):
    model = write_model("wide", hidden_size=256, intermediate_size=256, initializer_range=0.05)
    done = run(base, model=model, dtype=dtype, temperature=0.5, beta=0.1, learning_rate=1e-3)
    assert max(done.series(SAMPLER_GAP)) < (1e-10 if dtype == "float64" else 1e-4)
    assert done.series("kl")[0] == 0 and done.series("kl")[1] > 1e-3


def test_top_k_leaves_the_on_policy_ratio_at_one(base):
    done = run(base, top_k=2, loss_type="grpo")
    assert done.series("loss") == pytest.approx([0] * 3, abs=1e-12)  # minus the mean of ratio × advantage
    assert not any(done.series("clip_ratio/region_mean")) and min(done.series(SAMPLER_GAP)) > 0.1


def test_a_checkpoints_sampling_defaults_and_dropout_are_not_used(base):
    defaults = {"eos_token_id": helpers.STOP_IDS, "top_k": 1, "temperature": 0.1, "repetition_penalty": 2.0}
    model = write_model("opinionated", files={"generation_config.json": defaults}, attention_dropout=0.5)
    run(base, model=model, beta=0.1).assert_identical(run(base, beta=0.1))


def test_the_reference_is_the_starting_model_and_stays_frozen(base):
    warm = run(base).path / "final"
    done = run(base, model=warm, beta=0.1, max_steps=2, lr_scheduler_type="constant")
    after_one = run(base, model=warm, beta=0.1, max_steps=1, lr_scheduler_type="constant").path / "final"
    models, terms = [helpers.open_model(folder) for folder in (warm, after_one)], []
    for line in done.rollouts[2:]:
        for ids in line["completion_ids"]:
            ref, new = (helpers.plain_logps(m, line["prompt_ids"], ids) for m in models)
            terms += ((ref - new).exp() - (ref - new) - 1).tolist()
    assert done.series("kl") == [0, pytest.approx(sum(terms) / len(terms), abs=1e-10)]


def test_reference_sync_and_no_reference_at_beta_zero(base):
    options = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 1.0}
    assert [kl > 1e-20 for kl in run(base, **options).series("kl")] == [False, True, False]
    assert grpo.Policy.of(helpers.transformer(), Config()).reference is None


def test_a_truncated_completion_is_masked_but_stays_in_the_baseline(base):
    group = [1], [[20, 2], [2], [20, 21, 22]], [1, 0, 5]
    done = replay(base, group, mask_truncated_completions=True, scale_rewards="none")
    assert done.rollouts[0]["advantages"] == [-1, -2, 3]
    assert done.series("loss") == [pytest.approx((2 * 1 + 1 * 2) / 3)]


def test_the_stop_token_is_trained_on_even_if_it_is_the_pad_token(base, model):
    done = replay(base, ([7, 2, 8], [[5, 2], [5, 6, 7, 2]], [1, 0]), scale_rewards="none", max_steps=1)
    assert done.series("loss") == [pytest.approx((-0.5 * 2 + 0.5 * 4) / 6)]
    start, entropies = helpers.open_model(model), []
    for ids in ([5, 2], [5, 6, 7, 2]):
        logits = start.lm_head(start(torch.tensor([[7, 2, 8, *ids]])))[0, 2:-1]
        entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    assert done.series("entropy") == [pytest.approx(sum(entropies) / 6, abs=1e-10)]


@pytest.fixture
def passes(monkeypatch):
    """The prompts and completions of each forward pass."""
    seen, real = [], core.log_probs
    monkeypatch.setattr(core, "log_probs", lambda *args: seen.append(args[1:3]) or real(*args))
    return seen


def test_only_sampled_ids_are_trained_on(base, passes):
    """Not the prompt's own reply, nor re-encoded text: lone bytes do not survive decoding."""
    chat = [
        {"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))
    ]
    done = run(base, train_file=write_rows("chat.jsonl", [{"prompt": chat}] * 2), max_steps=1, beta=0.1)
    sampled = [ids for line in done.rollouts for ids in line["completion_ids"]]
    assert any("\ufffd" in text for line in done.rollouts for text in line["completions"])
    assert len(passes) == 2 and done.series(SAMPLER_GAP)[0] < 1e-10
    for prompts, completions in passes:  # the reference, then the policy
        assert completions == sampled
        assert helpers.tokenizer().decode(prompts[0]) == "user\na\nassistant\nb\nuser\nc\nassistant\n"


def test_ids_beyond_the_tokenizer_are_sampled_and_scored_alike(base):
    done = run(base, model=write_model("roomy", vocab_size=600))
    assert (
        max(x for line in done.rollouts for ids in line["completion_ids"] for x in ids) >= helpers.VOCABULARY
    )
    assert max(done.series(SAMPLER_GAP)) < 1e-10


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_non_finite_step_stops_before_the_weights_change(base, model, fault, monkeypatch):
    loaded, real = load(model, "float64"), core.grpo_loss
    if fault == "gradient":
        loaded.model.norm.weight.register_hook(lambda grad: grad + math.inf)
    else:
        monkeypatch.setattr(core, "grpo_loss", lambda *a: real(*a)._replace(total=real(*a).total + math.nan))
    with pytest.raises(UserError, match="not applied"):
        list(train(Config(**base), model=loaded))
    close(loaded.model.state_dict(), helpers.open_model(model).state_dict(), 0)


@pytest.mark.parametrize(
    "options", [{}, OFF_POLICY, {"steps_per_generation": 2, "gradient_accumulation_steps": 3}]
)
def test_replaying_a_runs_rollouts_reproduces_its_weights(base, eval_file, options):
    base |= {"max_steps": 5, "mask_truncated_completions": True} | options
    first = run(base, eval_file=eval_file)
    again = run(base, replay=first.path / "rollouts.jsonl", train_file=None, reward=None)
    close(again.weights, first.weights, 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rewards": [1]}, "rewards has 1 entries"),
        ({"rewards": [1, "x"]}, "a reward is a finite number"),
        ({"completion_ids": [[2], []]}, "one or more token ids"),
        ({"prompt_ids": [9999]}, "token ids below"),
    ],
)
def test_a_bad_replay_is_refused_by_line(base, change, cause):
    good = {"prompt_ids": [1], "completion_ids": [[2], [3]], "rewards": [1, None]}
    with pytest.raises(UserError, match=f"line 2.*{cause}"):
        run(base, replay=write_rows("bad.jsonl", [good, good | change]), num_generations=2)


def test_records_describe_the_run(base):
    def one(completions, **_):
        return [1] * len(completions)

    def some(completions, **_):
        return [None if n % 4 == 0 else 1 for n in range(len(completions))]

    [record] = run(base, reward=[one, one], reward_weights=[2, 0.5], max_steps=1).records()
    assert (record["reward"], record["rewards/one/mean"], record["frac_reward_zero_std"]) == (2.5, 1, 1)
    done = run(base, reward=some, max_steps=1)
    [record], lengths = done.records(), [len(ids) for line in done.rollouts for ids in line["completion_ids"]]
    assert (record["reward"], record["frac_unscored"], done.rollouts[0]["rewards"]) == (
        1,
        0.25,
        [None, 1, 1, 1],
    )
    assert record["completions/mean_length"] == sum(lengths) / 8
    assert record["num_tokens"] == sum(lengths) + 4 * sum(len(line["prompt_ids"]) for line in done.rollouts)


def test_train_yields_what_it_logs_and_always_logs_the_last_step(base):
    records = list(train(Config(**base | {"logging_steps": 2, "output_dir": "out"})))
    assert [record["step"] for record in records] == [2, 3] and records == helpers.lines("out/metrics.jsonl")
    assert records[0]["reward"] == pytest.approx(sum(run(base).series("reward")[:2]) / 2)
    config = json.loads(Path("out/config.json").read_text("utf-8"))
    assert (config["format_version"], config["generation_batch_size"]) == (2, 8) and config["versions"][
        "torch"
    ]


def test_epochs_set_the_length(base):
    assert run(base, max_steps=-1, num_train_epochs=1.5).series("step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("score", "stops", "why"),
    [
        (0, True, "100% of the groups tie"),
        (0, False, "--max_completion_length"),
        (None, True, "100% get None"),
    ],
)
def test_a_run_that_learns_nothing_says_why_once(base, capsys, score, stops, why):
    model = base["model"] if stops else write_model("endless", files={"generation_config.json": {}})
    run(base, model=model, reward=lambda completions, **_: [score] * len(completions), max_steps=12)
    out = capsys.readouterr().out
    assert out.count(why) == 1
    assert out.count("nothing was learned") == 1


@pytest.mark.parametrize(
    ("stage", "flag"), [("sample", "sampler_batch_size"), ("log_probs", "train_batch_size")]
)
def test_running_out_of_memory_names_the_flag(base, monkeypatch, stage, flag):
    monkeypatch.setattr(core, stage, lambda *_, **__: torch.empty(2**58))
    with pytest.raises(UserError, match=f"out of memory. Lower .*{flag}"):
        run(base)


def test_a_forward_pass_holds_one_micro_batch_at_most(base, passes):
    run(base, per_device_train_batch_size=2, generation_batch_size=16, beta=0.1)
    assert max(len(prompts) for prompts, _ in passes) == 2
