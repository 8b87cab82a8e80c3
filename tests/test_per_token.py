"""What an edited copy may put in a batch: values for each token, columns of its own, and a row twice."""

import math

import pytest
import torch

from plaingrpo import grpo
from plaingrpo.collate import Portion, groups_of, micro_batches, pad_batch
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import load

from helpers import close


@pytest.fixture
def stages(base):
    """The first stages of a step, on the given rows."""

    def start(rows, **changes):
        cfg = Config(**base | changes)
        model, chat = load(cfg.model, cfg.dtype)
        task, _ = open_tasks(cfg, chat)
        policy = grpo.Policy.of(model, cfg)
        return policy, policy.score(policy.roll_out(task, rows, "seed"), task)

    return start


def gradient(policy, batch):
    policy.model.zero_grad()
    policy.backward(batch, Portion())
    return [p.grad.clone() for p in policy.model.parameters()]


def test_weights_for_each_token_do_not_broadcast():
    logps = torch.zeros(3, 3)
    advantages = torch.tensor([1.0, 2.0, 3.0])
    loss = grpo.grpo_loss(logps, None, None, advantages, torch.ones(3, 3), torch.ones(3, 3), Config())
    assert loss.total == -18


@pytest.mark.parametrize("options", [{}, {"beta": 0.1, "kl_normalizer": "sequence"}, {"loss_type": "sapo"}])
def test_a_value_repeated_for_each_token_changes_nothing(stages, options):
    policy, rollouts = stages([0, 1], per_device_train_batch_size=4, **options)
    batch = policy.add_frozen_log_probs(policy.weigh(rollouts), Portion())
    expected = gradient(policy, batch)
    for name in ("advantages", "weights", "kl_weights"):
        setattr(batch, name, getattr(batch, name)[:, None].where(batch.loss_mask, math.nan))
    close(gradient(policy, batch), expected)


@pytest.mark.parametrize("kernels", ["plain", "fast"])
def test_only_completions_that_the_loss_ignores_get_no_backward_pass(stages, small_limits, kernels):
    policy, rollouts = stages([0, 1], kernels=kernels)
    batch = policy.weigh(rollouts)
    batch.advantages = torch.zeros(batch.loss_mask.shape).where(batch.loss_mask, math.nan)
    record = policy.backward(batch, Portion())
    assert policy.model.layers[0].mlp.up_proj.weight.grad is None
    assert record["entropy"][batch.loss_mask].isfinite().all()
    batch.advantages[5, 0] = 1
    assert all(x.any() for x in gradient(policy, batch))


def test_the_kl_keeps_its_own_weights_where_a_tokens_weight_is_0():
    cfg = Config(beta=1.0, kl_normalizer="sum")
    zeros, ones = torch.zeros(1, 2), torch.ones(1, 2)
    loss = grpo.grpo_loss(zeros, None, ones, ones, ones, zeros, cfg, kl_weights=torch.ones(1))
    close(loss.total, 2 * (math.e - 2), 1e-6)


def test_extra_columns_follow_their_completions(stages):
    policy, rollouts = stages([0, 1])
    batch = policy.weigh(rollouts)
    batch.extra["first id"] = torch.tensor([ids[0] for ids in batch.completion_ids])
    batch.extra["mask"] = batch.loss_mask.clone()
    shuffled = pad_batch(batch, 2, "train_batch")[torch.tensor([9, 3, 7, 0, 5, 1])]
    pieces = [piece for _, piece in micro_batches(shuffled, 2)]
    assert sum(map(len, pieces)) == 5
    for piece in pieces:
        assert piece.extra["first id"].tolist() == [ids[0] for ids in piece.completion_ids]
        assert torch.equal(piece.extra["mask"], piece.loss_mask)
    shuffled.extra.clear()
    assert len(batch.extra) == 2


@pytest.mark.parametrize("name", ["advantages", "weights", "extra.mine"])
@pytest.mark.parametrize("shape", [(), (9,), (8, 99), (8, 6, 1)])
def test_any_other_shape_is_refused(stages, name, shape):
    policy, rollouts = stages([0, 1])
    batch = policy.weigh(rollouts)
    columns = batch.extra if name == "extra.mine" else vars(batch)
    columns[name.removeprefix("extra.")] = torch.ones(shape)
    with pytest.raises(ValueError, match=rf"batch.{name} must be a tensor \[N\] or \[N, T\]"):
        policy.backward(batch, Portion())


@pytest.mark.parametrize("rows", [[3, 5, 3], [3, 3, 5]])
def test_a_repeated_row_is_a_new_group_with_new_samples(stages, rows):
    policy, rollouts = stages(rows)
    groups = groups_of(rollouts)
    assert [group[0].row for group in groups] == rows
    first, again = ([r.turns[0].ids for r in group] for group in groups if group[0].row == 3)
    assert first != again
    _, once = stages([3, 5])
    assert [r.turns[0].ids for r in rollouts if not r.repeat] == [r.turns[0].ids for r in once]
    alone = [policy.weigh(group).advantages for group in groups]
    batch = policy.weigh(rollouts)
    close(batch.advantages, torch.cat(alone))
    assert len(batch.groups()) == 3


@pytest.mark.parametrize("normalizer", ["token", "sequence", "constant", "sum", "micro_batch"])
def test_dropped_ties_are_as_if_they_had_never_been_sampled(stages, normalizer):
    options = {"normalizer": normalizer, "beta": 0.1, "whiten_advantages": True}
    policy, rollouts = stages([0, 1, 2], drop_tied_groups=True, **options)
    for rollout in rollouts[4:8]:
        rollout.reward = 0.7
    gradients = []
    for some, how in [(rollouts, policy), (rollouts[:4] + rollouts[8:], stages([0], **options)[0])]:
        batch = how.weigh(some)
        batch.ref_logps.fill_(-3)
        gradients.append(gradient(how, batch))
    close(*gradients)
    assert not policy.weigh(rollouts[4:8]).loss_mask.any()
