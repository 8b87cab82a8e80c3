"""Advantages and the loss, on inputs small enough to work out by hand."""

import math

import pytest
import torch

from plaingrpo import core
from plaingrpo.audit import probe
from plaingrpo.grpo import Config, advantages, grpo_loss, learning_rate, mode, token_weights

from helpers import close

NAN = math.nan
MASK = torch.tensor([[1, 0, 0], [1, 1, 1]]).bool()


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def loss_and_gradient(logps, A, mask, old=None, ref=None, weights=None, **options):
    cfg, leaf = Config(max_completion_length=4, **options), logps.clone().requires_grad_()
    weights = token_weights(mask, cfg) if weights is None else weights
    loss = grpo_loss(leaf, old, ref, tensor(A).to(leaf.dtype), mask, weights, cfg)
    return loss, torch.autograd.grad(loss.total, leaf)[0]


def centred(rewards, groups=None):
    return advantages(tensor(rewards), torch.tensor(groups or [0] * len(rewards)), "none")


def test_micro_batches_add_up_to_the_token_mean():
    logps, weights = -torch.ones(2, 3).double(), token_weights(MASK, Config())
    loss, gradient = loss_and_gradient(logps, [1, -1], MASK)
    close(loss.total, 0.5)
    close(gradient, [[-0.25, 0, 0], [0.25, 0.25, 0.25]])
    parts = [
        loss_and_gradient(logps[[n]], [A], MASK[[n]], weights=weights[[n]]) for n, A in enumerate([1, -1])
    ]
    close(sum(part.total for part, _ in parts), 0.5)
    close(torch.cat([part for _, part in parts]), gradient)


@pytest.mark.parametrize(
    ("loss_type", "expected"), [("grpo", 0), ("dapo", 0.5), ("dr_grpo", 0.25), ("bnpo", 0.5)]
)
@pytest.mark.parametrize(("padding", "copies"), [(0, 1), (4, 1), (0, 2)])
def test_each_aggregation_ignores_padding_and_duplication(loss_type, expected, padding, copies):
    mask = torch.nn.functional.pad(MASK, (0, padding)).repeat(copies, 1)
    loss, _ = loss_and_gradient(-torch.ones(mask.shape).double(), [1, -1] * copies, mask, loss_type=loss_type)
    close(loss.total, expected)


def test_a_masked_completion_leaves_the_token_mean():
    mask = MASK & torch.tensor([[True], [False]])
    close(loss_and_gradient(-torch.ones(2, 3).double(), [1, -1], mask)[0].total, -1)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_with_everything_masked_the_loss_is_zero(loss_type, level):
    options = {"loss_type": loss_type, "importance_sampling_level": level}
    loss, gradient = loss_and_gradient(-torch.ones(2, 3).double(), [1, -1], MASK & False, **options)
    assert loss.total == 0 and not gradient.any()
    assert token_weights(MASK & False, Config(**options)).isfinite().all()


@pytest.mark.parametrize("junk", [-100.0, 100.0, NAN, -math.inf])
def test_junk_outside_the_mask_reaches_neither_loss_nor_gradient(junk):
    logps, old, ref = (torch.full((2, 3), x) for x in (-1.0, -1.1, -0.5))
    clean, clean_gradient = loss_and_gradient(logps, [1, -1], MASK, old, ref, beta=0.1)
    for dirty in (
        [logps.where(MASK, junk), old, ref.where(MASK, 0)],
        [logps, *(x.where(MASK, junk) for x in (old, ref))],
    ):
        loss, gradient = loss_and_gradient(dirty[0], [1, -1], MASK, *dirty[1:], beta=0.1)
        assert loss.total == clean.total and torch.equal(gradient, clean_gradient)


@pytest.mark.parametrize(("corrected", "expected"), [(True, 0.221807), (False, 0.3)])
def test_expected_kl_and_its_gradient(corrected, expected):
    logits = tensor([0.8, 0.2]).log().requires_grad_()
    logps, cfg = logits.log_softmax(0)[:, None], Config(beta=1.0, use_bias_correction_kl=corrected)
    ref, mask = tensor([[0.5], [0.5]]).log(), torch.ones(2, 1)
    total = grpo_loss(logps, None, ref, tensor([0, 0]), mask, tensor([0.8, 0.2]), cfg).total
    close(total, 0.192745, 1e-6)
    close(torch.autograd.grad(total, logits)[0][0], expected, 1e-6)


def test_each_tokens_kl_is_k3():
    """k1 has the same expectation, and expected gradient, so only a single token tells them apart."""
    logps = tensor([[0.8], [0.2]]).log()
    loss, _ = loss_and_gradient(logps, [0, 0], MASK[:, :1], ref=tensor([[0.5], [0.5]]).log(), beta=1.0)
    close(loss.kl[:, 0], [0.625 - math.log(0.625) - 1, 2.5 - math.log(2.5) - 1])


def test_the_ratio_is_clipped_for_each_token():
    logps, old, mask = tensor([[0.3, 0.1]]).log(), tensor([[0.2, 0.2]]).log(), torch.ones(1, 2).bool()
    loss, gradient = loss_and_gradient(logps, [1], mask, old)
    close(loss.total, -0.85)
    close(gradient, [[0, -0.25]])
    close(
        loss_and_gradient(logps, [1], mask, old, importance_sampling_level="sequence")[0].total,
        -0.866025,
        1e-6,
    )


def test_clipping_is_counted_only_where_it_binds():
    logps, mask = tensor([[0.3, 0.1]] * 2).log(), torch.ones(2, 2).bool()
    loss, gradient = loss_and_gradient(logps, [1, -1], mask, tensor([[0.2, 0.2]] * 2).log())
    assert loss.clipped_high.tolist() == [[True, False], [False, False]]
    assert loss.clipped_low.tolist() == [[False, False], [False, True]]
    close(gradient, [[0, -0.125], [0.375, 0]])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards_give_exactly_zero(dtype, scale):
    for value in (0.7, 0.1, 1 / 3, -123.456, 1e9 / 7):
        for size in range(1, 20):
            assert not advantages(torch.full((size,), value, dtype=dtype), torch.zeros(size), scale).any()


def test_a_tiny_real_difference_survives():
    rewards, std = torch.tensor([1, 1, 1, 1.0078125], dtype=torch.bfloat16), 0.00390625
    close(advantages(rewards, torch.zeros(4)) * (std + 1e-4) / std, [-0.5, -0.5, -0.5, 1.5])


def test_groups_follow_their_ids():
    close(centred([1, 0, 1, 0], [5, 9, 5, 9]), [0, 0, 0, 0], 0)
    A = 0.5 / (0.5**0.5 + 1e-4)  # the defaults take grpo.py's own lines, and `centred` does not
    close(advantages(tensor([1, 7, 0, 7]), torch.tensor([9, 5, 9, 5])), [A, 0, -A, 0])


def test_an_unscored_reward_is_not_a_number():
    close(centred([1, NAN, 1]), [0, 0, 0], 0)
    close(centred([1, NAN, 0]), [0.5, 0, -0.5])
    close(advantages(tensor([1, NAN, NAN, NAN]), torch.tensor([0, 0, 1, 1])), [0, 0, 0, 0], 0)


@pytest.mark.parametrize(
    ("kind", "warmup", "expected"),
    [
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("linear", 2, [0, 0.5, 1, 0.5]),
        ("linear", 0.3, [0, 0.5, 1, 0.5]),
        ("cosine", 1, [0, 1, 0.75, 0.25]),
        ("constant", 2, [1, 1, 1, 1]),
        ("constant_with_warmup", 2, [0, 0.5, 1, 1]),
    ],
)
def test_schedules(kind, warmup, expected):
    cfg = Config(learning_rate=1, lr_scheduler_type=kind, warmup_steps=warmup)
    assert [learning_rate(cfg, step, 4) for step in range(4)] == pytest.approx(expected, abs=1e-12)


def test_mode_restores_every_submodule_when_nested_and_after_an_exception():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Sequential(torch.nn.Dropout()))
    model[1].eval()

    def state():
        return [module.training for module in model.modules()], torch.is_grad_enabled()

    with torch.no_grad():
        with pytest.raises(KeyError), mode(model, "train"):
            assert state() == ([True] * 4, True)
            with mode(model, "eval"):
                assert state() == ([False] * 4, False)
            assert state() == ([True] * 4, True)
            raise KeyError
        assert state() == ([True, True, False, False], False)
    with pytest.raises(ValueError, match="'test'"), mode(model, "test"):
        pass


def test_the_printed_equations_are_what_the_defaults_compute():
    assert "k_it = ρ_it (e^u - u - 1)" in core.__doc__ and "w = 1 / (tokens in the batch)" in core.__doc__

    def step(t):
        R = t["rewards"].view(-1, 8)
        A = ((R - R.mean(1, keepdim=True)) / (R.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        ratio = (t["logps"] - t["old_logps"]).exp()
        policy = -torch.minimum(ratio * A, ratio.clamp(0.8, 1.2) * A)
        u = t["ref_logps"] - t["logps"]
        kl = ratio * (u.exp() - u - 1)
        w = t["completion_mask"] / t["completion_mask"].sum().double()
        return {"loss": (w * (policy + 0.04 * kl)).sum()}

    assert probe(step, beta=0.04).ok
