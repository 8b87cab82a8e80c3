"""Other trainers' objectives in training. tests/test_audit.py checks each formula by itself."""

import math

import pytest
import torch

from plaingrpo import UserError, grpo
from plaingrpo.collate import Portion
from plaingrpo.command import read_flags
from plaingrpo.grpo import Config, advantages, grpo_loss, train
from plaingrpo.models import load

import helpers
import planted
from helpers import close, run, write_rows


@pytest.mark.parametrize("like", planted.TRAINERS)
def test_a_run_has_that_trainers_gradient(like, base):
    """With a top-k sampler, and as if the weights had left the old policy and the reference."""
    cfg = Config(**base | {"max_completion_length": 16}, like=like, per_device_train_batch_size=2, top_k=50)
    model, chat = load(base["model"], "float64")
    task, _ = grpo.open_tasks(cfg, chat)
    policy = grpo.Policy.of(model, cfg)
    batch = policy.weigh(policy.score(policy.roll_out(task, [0, 1], "seed"), task))
    logps, _, mask = grpo.log_probs(model, batch.prompt_ids, batch.completion_ids)
    noise = torch.randn(2, *mask.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    batch.old_logps, batch.ref_logps = logps.detach() + noise
    t = {
        name: getattr(batch, name).nan_to_num(0)
        for name in ("rewards", "old_logps", "ref_logps", "sampler_logps")
    }
    t |= {"logps": logps, "completion_mask": mask, "group": torch.tensor(batch.uids)}
    expected = helpers.gradients(model, planted.step(t, *planted.TRAINERS[like][::-1])["loss"])
    model.zero_grad()
    policy.backward(batch, Portion())
    close({name: p.grad for name, p in model.named_parameters()}, expected)


def test_like_prints_its_options_and_flags_override_it(base, capsys):
    done = run(base, like="verl", beta=0.0, loss_type="grpo", max_steps=1)
    printed = "".join(capsys.readouterr())
    assert "--std_epsilon 1e-06 --delta 3.0" in printed
    assert "--beta" not in printed
    assert "does nothing" not in printed
    cfg = read_flags(Config, ["--config", str(done.path / "config.json"), "--like", "slime"])
    assert (cfg.delta, cfg.kl_cap, cfg.loss_type, cfg.learning_rate) == (None, None, "grpo", 1e-2)
    with pytest.raises(UserError, match="--like was 'verl'"):
        run({"output_dir": done.path, "resume": True, "like": "slime"})


def test_a_lone_success_under_leave_one_out():
    """The others tie, so its std is 0 and nothing divides."""
    A = advantages(
        torch.tensor([0.1, 0.1, 0.1, 0.7], dtype=torch.float64),
        torch.zeros(4),
        "group",
        "leave_one_out",
        "leave_one_out",
        0.0,
    )
    close(A, [-0.2 / math.sqrt(0.12)] * 3 + [0.6])


@pytest.mark.parametrize(
    "options",
    [
        {"entropy_coef": 0.3, "reward": [helpers.function("first_prompt_only")]},
        {"like": "skyrl", "num_iterations": 2},
        {"like": "prime_rl", "top_k": 20, "reward": [helpers.function("first_prompt_only")]},
        {"whiten_advantages": True, "min_p": 0.3, "vllm_importance_sampling_correction": True},
    ],
    ids=lambda options: next(iter(options.items()))[0],
)
def test_the_split_and_skipping_ties_change_nothing(base, options):
    whole = run(base | options, skip_tied_groups=False)
    split = run(base | options, per_device_train_batch_size=1, gradient_accumulation_steps=8)
    close(split.weights, whole.weights)
    close(split.series("loss"), whole.series("loss"))


def test_the_sampler_correction_weighs_a_token_by_the_mass_that_top_k_kept(base):
    cfg = Config(vllm_importance_sampling_correction=True, vllm_importance_sampling_mode="token_truncate")
    logps, ones = torch.tensor([[0.5, 0.3]]).log(), torch.ones(1)
    loss = grpo_loss(logps, None, None, ones, torch.ones(1, 2), ones, cfg, logps - math.log(0.8))
    close(loss.policy, [[-0.8, -0.8]], 1e-6)
    with pytest.raises(ValueError, match="needs sampler_logps"):
        grpo_loss(logps, None, None, ones, torch.ones(1, 2), ones, cfg)
    group = {"prompt_ids": [11], "completion_ids": [[20]] * 4, "rewards": [0, 1, 0, 0]}
    with pytest.raises(UserError, match="lacks logps"):
        run(base, replay=write_rows("bare.jsonl", [group] * 2), like="open_instruct", max_steps=1)


def test_normalize_then_sum_replays_from_the_recorded_scores(base):
    options = base | {"reward": [helpers.function(name) for name in ("varied", "first_prompt_only")]}
    options |= {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": [1.0, 0.5]}
    done = run(options)
    close(run(options, replay=done.path / "rollouts.jsonl").weights, done.weights, 0)
    with pytest.raises(UserError, match="each reward weight"):
        run(options, replay=done.path / "rollouts.jsonl", reward_weights=[1.0])


@pytest.fixture
def dynamic(base):
    rows = [{"prompt": f"{n}?"} for n in range(24)]
    return base | {
        "train_file": write_rows("many.jsonl", rows),
        "reward": [helpers.function("even_prompts")],
        "like": "dapo",
    }


def test_dynamic_sampling_fills_the_batch_up_to_its_cap(dynamic):
    plain, done = run(dynamic, dynamic_sampling=False), run(dynamic, dynamic_sampling_rounds=8)
    assert any(plain.series("frac_reward_zero_std")) and not any(done.series("frac_reward_zero_std"))
    assert all(line["row"] % 2 == 0 for line in done.rollouts) and len(done.rollouts) == len(plain.rollouts)
    assert done.series("dynamic_sampling/reward")[0] == plain.series("reward")[0]
    hopeless = run(
        dynamic, reward=lambda prompts, **_: [0] * len(prompts), max_steps=1, dynamic_sampling_rounds=2
    )
    assert hopeless.series("dynamic_sampling/rounds") == [2] and hopeless.series("frac_reward_zero_std") == [
        1
    ]


def test_dynamic_sampling_is_exact_under_resume_replay_and_ranks(dynamic):
    done = run(dynamic)
    records = train(Config(**dynamic, output_dir="out"))
    next(records)
    records.close()
    run({"output_dir": "out", "resume": True}).assert_identical(done)
    close(run(dynamic, replay=done.path / "rollouts.jsonl").weights, done.weights, 0)
    helpers.run_on_ranks(2, dynamic, per_device_train_batch_size=4).assert_equal_up_to_rounding(done)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "needs either"),
        ({"lr_scheduler_kwargs": {"min_lr": 0}}, "goes with"),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"num_cycles": 2}},
            "needs either",
        ),
        ({"kl_in": "advantages"}, "needs --kl_estimator k1"),
        ({"vllm_importance_sampling_clip_min": 4}, "below its clip_max"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises(UserError, match=words):
        Config(**options)


def test_rounding_does_not_choose_the_sign_of_the_abs_kls_gradient(base):
    """The reference reads a whole batch, and the policy a portion of it, so their rounding differs."""
    base |= {"kl_estimator": "abs", "use_bias_correction_kl": False, "beta": 1.0, "max_steps": 1}
    base |= {"generation_batch_size": 12, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    close(run(base).weights, run(base, beta=1e-30).weights)

    logps = torch.zeros(1, 3, requires_grad=True)
    cfg = Config(beta=1.0, kl_estimator="abs", use_bias_correction_kl=False)
    ref = torch.tensor([[1e-6, -1e-6, 0.1]])
    grpo_loss(logps, None, ref, torch.zeros(1), torch.ones(1, 3), torch.ones(1), cfg).total.backward()
    assert logps.grad.tolist() == [[0, 0, -1]]
