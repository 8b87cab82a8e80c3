"""The objective under every option: the equations of grpo.py, and variants.py's where an option asks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plaingrpo import core, variants
from plaingrpo.collate import Batch, Rollout, per_token
from plaingrpo.config import Config, check_options
from plaingrpo.edits import refuse_edits
from plaingrpo.variants import Loss

_OF_WEIGHING = ("mask_truncated_completions", "drop_tied_groups", "whiten_advantages")


def advantages(
    rewards: Tensor,
    group: Tensor,
    scale_rewards: str = "group",
    baseline: str = "mean",
    std_type: str = "sample",
    std_epsilon: float = 1e-4,
) -> Tensor:
    """Equation (1), in float64. Rewards [N] with equal `group` [N] are compared; NaN means unscored."""
    check_options(scale_rewards=scale_rewards, baseline=baseline, std_type=std_type, std_epsilon=std_epsilon)
    if (scale_rewards, baseline, std_type) == ("group", "mean", "sample"):
        return core.advantages(rewards.double(), group, std_epsilon)
    return variants.other_advantages(rewards.double(), group, scale_rewards, baseline, std_type, std_epsilon)


def token_weights(mask: Tensor, cfg: Config, normalizer: str | None = None) -> Tensor:
    """The w of equation (5), [N], from a whole batch's mask [N, T]."""
    check_options(normalizer=normalizer)
    normalizer = normalizer or cfg.normalizer_in_use
    if normalizer != "token":
        return variants.WEIGHTS[normalizer](mask.sum(1).double(), cfg)
    return cfg.program.module.token_weights(mask)


def grpo_loss(
    logps: Tensor,
    old_logps: Tensor | None,
    ref_logps: Tensor | None,
    advantages: Tensor,
    mask: Tensor,
    weights: Tensor,
    cfg: Config,
    sampler_logps: Tensor | None = None,
    kl_weights: Tensor | None = None,
) -> Loss:
    """Equations (2) to (5). Log-probs and the mask are [N, T]; advantages and weights [N] or [N, T]."""
    if cfg.beta and ref_logps is None:
        raise ValueError(f"beta is {cfg.beta}, so the loss needs ref_logps")
    mask = mask.bool()
    old = logps.detach() if old_logps is None else old_logps
    ref = logps if ref_logps is None else ref_logps
    plain = cfg.program.module.grpo_loss(logps, old, ref, advantages, mask, weights, cfg)
    return with_options(
        plain, variants.Tokens(logps, old, ref, sampler_logps, advantages, mask), weights, kl_weights, cfg
    )


def with_options(
    plain: Any, tokens: variants.Tokens, weights: Tensor, kl_weights: Tensor | None, cfg: Config
) -> Loss:
    """`plain` is what `grpo_loss` in grpo.py made of these tokens. Options may replace whole terms of it."""
    mask = tokens.mask
    A = per_token(tokens.A, mask, "advantages")
    low, high = variants.clip_range(cfg)
    is_low = mask & (plain.ratio < low) & (A < 0)
    is_high = mask & (plain.ratio > high) & (A > 0)
    loss = Loss(plain.total, plain.ratio, plain.policy, plain.kl, is_low, is_high)
    if not variants.replaces_terms(cfg):
        return loss
    logps = tokens.logps.where(mask, 0)
    ref = tokens.ref.where(mask, 0) if cfg.beta else logps
    masked = tokens._replace(logps=logps, old=tokens.old.where(mask, 0), ref=ref, A=A)
    return variants.other_terms(loss, masked, per_token(weights, mask, "weights"), kl_weights, cfg)


def refuse_skipped_edits(cfg: Config) -> None:
    """Those of an equation, or of a stage, that these options replace."""
    other = "an option of the objective"
    if _has_other_advantages(cfg):
        refuse_edits(cfg, ["advantages", "Policy.weigh"], other)
    if cfg.normalizer_in_use != "token":
        refuse_edits(cfg, ["token_weights", "Policy.weigh"], other)
    for name in _OF_WEIGHING:
        if getattr(cfg, name):
            refuse_edits(cfg, ["Policy.weigh"], f"--{name}")
    if variants.replaces_terms(cfg):
        refuse_edits(cfg, ["grpo_loss", "Policy.batch_loss"], other)


# ---------------------------------------------------------------------------- on a whole batch


def _has_other_advantages(cfg: Config) -> bool:
    return 1 in variants.replaced_equations(cfg) or cfg.multi_objective_aggregation == "normalize_then_sum"


def reweigh(batch: Batch, rollouts: list[Rollout], cfg: Config, cohorts: Sequence[int] = ()) -> None:
    """Change what `weigh` in grpo.py has made, as far as the options ask for it."""
    if cfg.mask_truncated_completions:  # their rewards still count in their group's mean
        turns = [turn for rollout in rollouts for turn in rollout.turns]
        batch.loss_mask[[turn.finish_reason == "length" for turn in turns]] = False
    if _has_other_advantages(cfg):
        _replace_advantages(batch, rollouts, cfg)

    kept = torch.ones(len(batch), dtype=torch.bool)
    if cfg.drop_tied_groups:  # open-instruct and prime-rl go on as if these had never been sampled
        for indices in batch.groups():
            rewards = batch.rewards[indices]
            kept[indices] = len(rewards[~rewards.isnan()].unique()) > 1
        batch.loss_mask[~kept] = False
    if cfg.whiten_advantages:
        is_scored = ~batch.rewards[batch.is_last_step].isnan()
        tokens = batch.loss_mask.sum(1) * is_scored[batch.trajectory_ids]
        batch.advantages = variants.whiten(batch.advantages, tokens, cfg)

    order = _bnpo_order(batch.loss_mask, () if cfg.normalizer else cohorts)
    order = order[kept[order]]

    def weights_in_order(normalizer: str | None) -> Tensor:
        """0 for the completions that are dropped."""
        if not len(order):
            return torch.zeros_like(batch.weights)
        weights = token_weights(batch.loss_mask[order], cfg, normalizer)
        return weights.new_zeros(len(batch), *weights.shape[1:]).index_copy(0, order, weights)

    if cfg.normalizer_in_use != "token" or cfg.mask_truncated_completions or cfg.drop_tied_groups:
        batch.weights = weights_in_order(None)
    batch.kl_weights = weights_in_order(cfg.kl_normalizer) if cfg.kl_normalizer else batch.weights.clone()


def _replace_advantages(batch: Batch, rollouts: list[Rollout], cfg: Config) -> None:
    rewards = batch.rewards[batch.is_last_step]
    group = torch.tensor([rollout.group for rollout in rollouts])
    scale_rewards = cfg.scale_rewards
    if cfg.multi_objective_aggregation == "normalize_then_sum":
        # GDPO normalises each reward function's scores in their groups, and then their sums over the batch.
        rows = [[math.nan if x is None else x for x in rollout.scores.values()] for rollout in rollouts]
        scores = torch.tensor(rows, dtype=torch.float64)
        weights = cfg.reward_weights or [1.0] * scores.shape[1]
        rewards = variants.normalize_then_sum(scores, weights, lambda column: advantages(column, group))
        batch.rewards[batch.is_last_step] = rewards
        group = torch.zeros_like(group)
        scale_rewards = "group"
    A = advantages(rewards, group, scale_rewards, cfg.baseline, cfg.std_type, cfg.std_epsilon)
    batch.advantages = A[batch.trajectory_ids]


def _bnpo_order(mask: Tensor, cohorts: Sequence[int]) -> Tensor:
    """TRL fills micro-batches by length, among completions that share their steps. Only bnpo notices that."""
    if not cohorts:
        return torch.arange(len(mask))
    portion_size = math.ceil(len(mask) / len(cohorts))
    cohort = torch.tensor(cohorts).repeat_interleave(portion_size)[: len(mask)]
    by_length = mask.sum(1).argsort(stable=True)
    return by_length[cohort[by_length].argsort(stable=True)]
