"""GRPO (Shao et al. 2024): sample a group of answers to a prompt, and move toward the better ones.

    (1) advantage   A_i = (R_i - mean R) / (std R + 1e-4)       over the rewards R of a group
    (2) ratio       ρ_it = π(y_it) / π_old(y_it)                for token t of completion i
    (3) policy      p_it = -min(ρ_it A_i, clip(ρ_it, 1 - ε, 1 + ε_high) A_i)
    (4) KL          k_it = e^u - u - 1, with u = log π_ref(y_it) - log π(y_it)
    (5) loss        L = Σ_it w_i (p_it + β k_it)                the weights w depend on `loss_type`

π is the policy being trained, π_old the one that sampled the tokens y, and π_ref the frozen starting model.
Defaults are TRL's, which depart from the paper: a mean over all tokens (DAPO), and β = 0. Lines that call
`variants` bring in other trainers' formulas (--like verl). They are off by default: skip them at first.

Read the objective, then `train`, then the stages that it calls, which follow in their order. To change
something, run an edited copy of this file. examples/minimal.py is the same algorithm as one short loop.

With no flags this runs the `sort` task on a tiny model: 250 supervised steps (`warm_up`), then 250 updates
of 32 prompts × 8 completions at learning rate 0.0005. Options and recipes are in plaingrpo/config.py.

Shapes: N rows (a row is one completion), T tokens in the longest completion.
"""

from plaingrpo.command import exit_status, read_flags
from plaingrpo.config import Config as Config
from plaingrpo.config import check_options

# To add an option, subclass Config here, under the same name and with @dataclass(frozen=True).
# Each new field becomes a flag.

if __name__ == "__main__":  # before the other imports, so that --help and a typo do not wait for torch
    flags = read_flags(Config)

import copy
import math
import random
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from plaingrpo.kernels import for_training
from torch import Tensor, nn

from plaingrpo import UserError, out_of_memory, variants
from plaingrpo.collate import (
    WHOLE,
    Batch,
    Part,
    Plan,
    Rollout,
    collate,
    groups_of,
    micro_batches,
    next_token_targets,
    pad_batch,
    prefix_tree,
    to_batch,
)
from plaingrpo.data import Task, open_tasks
from plaingrpo.journal import Journal, explain
from plaingrpo.model import Transformer
from plaingrpo.models import Chat, Loaded, make_trainable, open_model
from plaingrpo.ranks import ALONE, Ranks, join_ranks
from plaingrpo.sampler import Memory, Sampling, sample


@contextmanager
def mode(model: nn.Module, name: Literal["train", "eval"]) -> Iterator[None]:
    """Train mode with gradients, or eval mode without. Afterwards every submodule is as it was found."""
    if name not in ("train", "eval"):
        raise ValueError(f"mode must be 'train' or 'eval', not {name!r}")
    found = [(module, module.training) for module in model.modules()]
    try:
        with torch.set_grad_enabled(name == "train"):
            model.train(name == "train")
            yield
    finally:
        for module, training in found:
            module.training = training


# ---------------------------------------------------------------------------- the objective


def advantages(
    rewards: Tensor,
    group: Tensor,
    scale_rewards: str = "group",
    baseline: str = "mean",
    std_type: str = "sample",
    std_epsilon: float = 1e-4,
) -> Tensor:
    """Equation (1), in float64. Rows with equal `group` [N] are compared; a NaN reward is unscored.

    Rewards [1, 0, NaN] give [0.707, -0.707, 0]: the std divides by n - 1, and an unscored row gets 0.
    """
    check_options(scale_rewards=scale_rewards, baseline=baseline, std_type=std_type, std_epsilon=std_epsilon)
    centred, std, n = _centre(rewards.double(), group, std_type)
    if scale_rewards == "batch":
        _, std, _ = _centre(rewards.double(), torch.zeros_like(group), std_type)
    if baseline == "leave_one_out":
        centred = variants.leave_one_out(centred, n)
    return centred if scale_rewards == "none" else centred / (std + std_epsilon).where(std > 0, 1)


def _centre(rewards: Tensor, group: Tensor, std_type: str) -> tuple[Tensor, Tensor, Tensor]:
    """For each row, its reward minus its group's mean, and its group's standard deviation and size."""
    scored, group = ~rewards.isnan(), group.unique(return_inverse=True)[1]

    def over_group(how: str, values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, group, values, how, include_self=False)[group]

    n = over_group("sum", scored.double())
    # Subtract the group's best first. Equal rewards then give exactly 0, which a rounded mean might not.
    behind = (rewards - over_group("amax", rewards.where(scored, -math.inf))).where(scored, 0)
    centred = (behind - over_group("sum", behind) / n).where(scored, 0)
    std = (over_group("sum", centred**2) / (n - 1).clamp(min=1)).sqrt()
    return centred, std if std_type == "sample" else variants.other_std(std_type, centred, std, n), n


def token_weights(mask: Tensor, cfg: Config, normalizer: str | None = None) -> Tensor:
    """The w of equation (5), from a whole batch's mask [N, T]: one weight for all tokens of a row, [N].

    The weights are fixed before the batch is split, so a micro-batch only adds its part of a sum.
    """
    check_options(normalizer=normalizer)
    lengths, normalizer = mask.sum(1).double(), normalizer or cfg.normalizer_in_use
    N = len(lengths)
    if normalizer == "sequence":  # loss_type grpo: completions weigh the same, so a long one's tokens less
        return 1 / (N * lengths.clamp(min=1))
    if normalizer == "constant":  # dr_grpo
        return torch.full_like(lengths, 1 / (N * cfg.max_completion_length))
    if normalizer == "sum":  # a completion's tokens are added up, and the completions averaged
        return torch.full_like(lengths, 1 / N)
    if normalizer == "micro_batch":  # bnpo, a mean of micro-batch means: the one that depends on the split
        micro = lengths.split(cfg.per_device_train_batch_size)
        return torch.cat([1 / (len(micro) * n.sum().clamp(min=1)).expand(len(n)) for n in micro])
    return 1 / lengths.sum().clamp(min=1).expand(N)  # "token", for dapo: every token weighs the same


class Loss(NamedTuple):
    """The loss, and its terms for each token."""

    total: Tensor  # a scalar; the rest are [N, T], and mean nothing where the mask is off
    ratio: Tensor
    policy: Tensor
    kl: Tensor
    clipped_low: Tensor  # bool: the clip binds here
    clipped_high: Tensor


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
    """Equations (2) to (5). Log-probs and the mask are [N, T]; advantages and weights are [N].

    Without `old_logps` the policy is the one that sampled. The ratio is then 1, but its gradient is that
    of log π, so this is REINFORCE. The clip acts only on samples that are used after the weights have moved.
    If you add a term that A does not multiply, see `skip_ties`.
    """
    mask, A = mask.bool(), advantages.reshape(len(mask), -1)
    logps = logps.where(mask, 0)  # mask before any exp, or junk outside the mask would reach the gradient
    old = logps.detach() if old_logps is None else old_logps.where(mask, 0)
    if cfg.beta and ref_logps is None:
        raise ValueError(f"beta is {cfg.beta}, so the loss needs ref_logps")
    ref = logps if ref_logps is None else ref_logps.where(mask, 0)
    old, A = variants.other_inputs(old, A, ref, sampler_logps, mask, cfg)  # by default, the same

    log_ratio = logps - old
    ratio = token_ratio = log_ratio.exp()  # (2)
    if cfg.importance_sampling_level == "sequence":  # GSPO: the geometric mean over the completion
        ratio = (log_ratio.sum(1) / mask.sum(1).clamp(min=1)).exp()[:, None].expand_as(logps)

    if cfg.loss_type in variants.POLICIES:
        policy, too_low, too_high = variants.POLICIES[cfg.loss_type](ratio, A, logps, old, cfg)
    else:
        low, high = 1 - cfg.epsilon, 1 + (cfg.epsilon if cfg.epsilon_high is None else cfg.epsilon_high)
        clipped = ratio.clamp(low, high)
        ratio = ratio if cfg.delta is None else ratio.clamp(max=cfg.delta)
        policy = -torch.minimum(ratio * A, clipped * A)  # (3)
        too_low, too_high = (ratio < low) & (A < 0), (ratio > high) & (A > 0)
    if cfg.vllm_importance_sampling_correction:
        policy = policy * variants.sampler_correction(old, sampler_logps, mask, cfg)

    kl, beta = torch.zeros_like(logps), variants.kl_coefficient(weights, kl_weights, cfg)
    if cfg.beta:
        u = ref - logps
        kl = u.exp() - u - 1  # (4)
        kl = variants.other_kl(kl, u, cfg)
        if cfg.use_bias_correction_kl:
            kl = kl * token_ratio

    total = (weights[:, None] * (policy + beta * kl)).where(mask, 0).sum()  # (5)
    return Loss(total, ratio, policy, kl, mask & too_low, mask & too_high)


# ---------------------------------------------------------------------------- the loop


def train(
    cfg: Config,
    *,
    model: Loaded | None = None,
    train_dataset: Sequence[Mapping[str, Any]] | None = None,
    eval_dataset: Sequence[Mapping[str, Any]] | None = None,
    reward: Sequence[Callable[..., Any]] | Callable[..., Any] = (),
    compute_metrics: Callable[..., dict[str, Any]] | None = None,
    env: Callable[..., Any] | None = None,
    tools: Sequence[Callable[..., Any]] = (),
) -> Generator[dict[str, Any], None, None]:
    """Train, write the run folder, and yield each metric record. An argument overrides its option in `cfg`.

    The journal keeps the logs and checkpoints, and changes no number. Without torchrun, `ranks` does nothing.
    """
    with join_ranks(cfg) as ranks, Journal(cfg, ranks, __file__) as journal:
        cfg = cfg.for_ranks(ranks.trainers)
        policy, chat = open_model(cfg, model)
        task, held_out = open_tasks(
            cfg, chat, train_dataset, eval_dataset, reward, compute_metrics, env, tools
        )
        plan = Plan(cfg, task.epoch_size, ranks.trainers, task.recorded_groups)
        journal.open(cfg, plan, policy, task, held_out)
        journal.add_warm_up(prepare(policy, journal.demonstrations(), cfg, ranks))
        reference, optimizer = make_reference(policy, cfg, ranks), make_optimizer(policy, cfg)
        batch = journal.restore(reference, optimizer)  # on --resume: the weights, and a batch still in use

        if journal.evaluation_is_due:
            yield _validate(policy, reference, cfg, ranks, journal)
        for step in range(journal.step, plan.steps):
            # By default an update has one part: a new batch, on the next prompts of a shuffled epoch. The
            # batch flags can cut a batch into equal parts, of which each update takes the next few.
            for part in plan.parts(step):
                if part.is_new:
                    seed, state = f"{cfg.seed} train {step}", journal.trainer_state
                    rollouts = roll_out(policy, task, plan.prompts(part.generation), seed, cfg, ranks)
                    rollouts = score(rollouts, task, cfg, state, ranks)
                    if cfg.dynamic_sampling:
                        rollouts = replace_ties(policy, rollouts, task, seed, cfg, state, ranks)
                    batch = weigh(rollouts, task, cfg, part)
                    journal.add_rollouts(rollouts, batch)
                    batch = add_frozen_log_probs(policy, reference, batch, cfg, part, ranks)
                rows, logps, entropy, loss = backward(policy, batch, cfg, part, ranks)
                journal.add_tokens(rows, logps, entropy, loss)

            norm, rate = clip_gradient(policy, cfg, journal.loss, ranks), learning_rate(cfg, step, plan.steps)
            with journal.updating(batch, norm, rate):
                update(optimizer, rate)
                if reference and cfg.sync_ref_model and (step + 1) % cfg.ref_model_sync_steps == 0:
                    sync_reference(reference, policy, cfg)
            ranks.send_weights(policy, step + 1)
            yield from journal.records()
            if journal.evaluation_is_due:
                yield _validate(policy, reference, cfg, ranks, journal)
        journal.finish()


# ---------------------------------------------------------------------------- the stages of a step


@out_of_memory("--sampler_batch_size")
def roll_out(
    model: Transformer,
    task: Task,
    rows: list[int],
    seed: str,
    cfg: Config,
    ranks: Ranks = ALONE,
    n: int | None = None,
    greedy: bool = False,
) -> list[Rollout]:
    """Sample: a group of `n` attempts (by default num_generations) at each of these rows of the data."""
    if task.recorded_groups:  # --replay
        return task.recorded(rows)
    how = _sampling(cfg, task.chat, 0 if greedy else cfg.temperature)
    rollouts = ranks.share([Rollout(row, index) for row in rows for index in range(n or cfg.num_generations)])
    images = task.images([rollout.row for rollout in rollouts])
    memory = Memory()  # lets an episode's next turn go on from the cache of its last
    with mode(model, "eval"):
        for start in range(0, len(rollouts), how.batch_size):
            waiting = dict(enumerate(rollouts[start : start + how.batch_size], start))
            while waiting:  # once, unless an environment replies and so asks for another turn
                seeds = [f"{seed} {r.row} {r.index} {len(r.turns)}" for r in waiting.values()]
                shown = {name: [column[n] for n in waiting] for name, column in images.items()}
                turns = sample(model, [*map(task.prompt, waiting.values())], seeds, how, memory, **shown)
                for rollout, turn in zip(waiting.values(), turns, strict=True):
                    rollout.turns.append(turn)
                waiting = {n: rollout for n, rollout in waiting.items() if task.ask_environment(rollout)}
    return rollouts


def _sampling(cfg: Config, chat: Chat, temperature: float) -> Sampling:
    return Sampling(
        max_new_tokens=cfg.max_completion_length,
        temperature=temperature,
        top_k=cfg.top_k,
        top_p=cfg.top_p,
        min_p=cfg.min_p or 0.0,
        stop_ids=chat.stop_ids,
        stop_strings=cfg.stop_strings or (),
        decode=lambda ids: chat.decode(ids, special=True),
        batch_size=cfg.sampler_batch_size,
    )


def score(
    rollouts: list[Rollout], task: Task, cfg: Config, trainer_state: Any = None, ranks: Ranks = ALONE
) -> list[Rollout]:
    """Score: a reward is the weighted sum of the reward functions' scores, or None if none gave one."""
    if task.recorded_groups:  # a replay has its rewards
        return rollouts
    for rollout, scores in zip(rollouts, task.scores(rollouts, trainer_state), strict=True):
        weights = cfg.reward_weights or [1.0] * len(scores)
        given = [weight * x for weight, x in zip(weights, scores.values(), strict=True) if x is not None]
        rollout.scores, rollout.reward = scores, sum(given) if given else None
    return ranks.gather_rollouts(rollouts)


def replace_ties(
    model: Transformer,
    rollouts: list[Rollout],
    task: Task,
    seed: str,
    cfg: Config,
    trainer_state: Any = None,
    ranks: Ranks = ALONE,
) -> list[Rollout]:
    """Dynamic sampling (DAPO): a tied group teaches nothing, so one on another prompt takes its place.

    Each round samples a whole batch of spare prompts. Ties that are left after the last round stay.
    """
    if task.recorded_groups:  # a replay holds the groups that were kept
        return rollouts
    groups, taken = groups_of(rollouts), {rollout.row for rollout in rollouts}
    size, rewards = len(groups), [rollout.reward for rollout in rollouts if rollout.reward is not None]
    drawn = random.Random(f"{seed} {min(taken)}").sample(  # from the seed alone, so a resume draws the same
        range(len(task)), min(len(task), (cfg.dynamic_sampling_rounds + 1) * size)
    )
    spare, rounds = [row for row in drawn if row not in taken], 0

    def is_tied(group: list[Rollout]) -> bool:
        return len({rollout.reward for rollout in group} - {None}) < 2

    while spare and rounds < cfg.dynamic_sampling_rounds and any(map(is_tied, groups)):
        rows, spare, rounds = spare[:size], spare[size:], rounds + 1
        fresh = score(roll_out(model, task, rows, seed, cfg, ranks), task, cfg, trainer_state, ranks)
        useful = [group for group in groups_of(fresh) if not is_tied(group)]
        groups = [useful.pop(0) if useful and is_tied(group) else group for group in groups]
    groups[0][0].metrics |= {"dynamic_sampling/rounds": [rounds], "dynamic_sampling/reward": rewards}
    return [rollout for group in groups for rollout in group]


def weigh(rollouts: list[Rollout], task: Task, cfg: Config, part: Part = WHOLE) -> Batch:
    """Weigh: a row for each completion, with its loss mask, its advantage and its tokens' weight."""
    # The mask starts with every sampled token, the stop token too. A reward of None becomes NaN.
    batch = to_batch(rollouts, **task.images([rollout.row for rollout in rollouts]))
    if cfg.mask_truncated_completions:  # their rewards still count in their group's mean
        batch.loss_mask[[turn.finish_reason == "length" for r in rollouts for turn in r.turns]] = False
    if cfg.multi_objective_aggregation == "normalize_then_sum":
        scores = torch.from_numpy(np.array([[*rollout.scores.values()] for rollout in rollouts], float))
        z = partial(advantages, group=torch.tensor([rollout.row for rollout in rollouts]))
        weights = cfg.reward_weights or [1.0] * scores.shape[1]
        batch.rewards[batch.is_last_step] = variants.normalize_then_sum(scores, weights, z)
    batch.advantages, batch.weights, batch.kl_weights = _advantages_and_weights(batch, cfg, part)
    return batch


def _advantages_and_weights(batch: Batch, cfg: Config, part: Part = WHOLE) -> tuple[Tensor, Tensor, Tensor]:
    last = batch.is_last_step  # an episode has a row for each turn, and its reward on the last
    rewards, group, scale = batch.rewards[last], torch.tensor(batch.uids)[last], cfg.scale_rewards
    if cfg.multi_objective_aggregation == "normalize_then_sum":  # those sums are compared over the batch
        group, scale = torch.zeros_like(group), "group"
    episode = last.cumsum(0) - last.long()  # every turn gets its episode's advantage
    A = advantages(rewards, group, scale, cfg.baseline, cfg.std_type, cfg.std_epsilon)[episode]
    if cfg.whiten_advantages:
        A = variants.whiten(A, batch.loss_mask.sum(1) * ~rewards.isnan()[episode], cfg)
    # Only bnpo's weights depend on the order of the rows, which TRL sorts by length.
    order = torch.arange(len(A)) if cfg.normalizer else part.bnpo_order(batch.loss_mask)
    mask, back = batch.loss_mask[order], order.argsort()
    return A, token_weights(mask, cfg)[back], token_weights(mask, cfg, cfg.kl_normalizer)[back]


def log_probs(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    temperature: float = 1.0,
    **images: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Log-probs: log π and the entropy at each completion token, and the mask of those tokens.

    All are [N, T] on the CPU. The first two are float64, are 0 outside the mask, and have gradients.
    """
    if len(prompts) != len(completions) or not min(map(len, prompts), default=0) or not temperature > 0:
        raise ValueError("give one prompt for each completion, none of them empty, and a temperature above 0")
    # Pack all sequences into one, with each shared beginning once. A last token predicts nothing.
    sequences = [[*prompt, *ids[:-1]] for prompt, ids in zip(prompts, completions, strict=True)]
    inputs, paths = prefix_tree(sequences, **images)
    hidden = model(**{name: x if name in images else x.to(model.device) for name, x in inputs.items()})[0]

    # A token is predicted at the token before it. Completions that begin alike share those predictions too.
    before = [path[len(prompt) - 1 :] for prompt, path in zip(prompts, paths, strict=True)]
    pairs = [pair for at, ids in zip(before, completions, strict=True) for pair in zip(at, ids, strict=False)]
    distinct = {pair: n for n, pair in enumerate(dict.fromkeys(pairs))}
    index, targets = torch.tensor([*distinct], dtype=torch.long, device=model.device).view(-1, 2).T
    results = model.logps(hidden.index_select(0, index), targets, temperature)

    back = torch.tensor([distinct[pair] for pair in pairs], dtype=torch.long)
    mask = torch.arange(max(map(len, completions))) < torch.tensor([[len(ids)] for ids in completions])
    logps, entropy = (mask.double().masked_scatter(mask, x.cpu().double()[back]) for x in results)
    return logps, entropy, mask


@out_of_memory("--per_device_train_batch_size or --per_device_eval_batch_size")
def frozen_log_probs(
    model: Transformer, batch: Batch, size: int, cfg: Config, ranks: Ranks = ALONE
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropies [N, T] with no gradient, `size` rows at a time. NaN outside the loss mask."""
    found = torch.zeros(2, *batch.loss_mask.shape, dtype=torch.float64)
    with mode(model, "eval"):
        lean = for_training(model)
        for where, b in micro_batches(batch, size, ranks.rank, ranks.trainers):
            results = log_probs(lean, b.prompt_ids, b.completion_ids, cfg.temperature, **b.images())
            found[0][where], found[1][where], _ = results
    logps, entropy = ranks.sum(found).where(batch.loss_mask, math.nan)
    return logps, entropy


def add_frozen_log_probs(
    model: Transformer,
    reference: Transformer | None,
    batch: Batch,
    cfg: Config,
    part: Part = WHOLE,
    ranks: Ranks = ALONE,
) -> Batch:
    """A new batch with log π_ref, and with log π_old for the rows that wait for a later update."""
    batch = pad_batch(batch, -len(batch) % part.count, "train_batch")  # episodes may not divide evenly
    size = cfg.per_device_train_batch_size
    if reference:
        batch.ref_logps, _ = frozen_log_probs(reference, batch, size, cfg, ranks)
    # The parts that later updates take; by default there are none. This update's get π_old in `backward`.
    for rows in part.cut(batch)[part.left_in_update :]:
        batch.old_logps[rows], _ = frozen_log_probs(model, skip_ties(batch[rows], cfg), size, cfg, ranks)
    return batch


def batch_loss(logps: Tensor, batch: Batch, cfg: Config) -> Loss:
    """Loss: `grpo_loss` of these log-probs, with everything else taken from the batch."""
    old_logps = batch.old_logps_or(logps.detach())  # none are stored until the weights have moved
    rest = batch.advantages, batch.loss_mask, batch.weights, cfg, batch.sampler_logps, batch.kl_weights
    return grpo_loss(logps, old_logps, batch.ref_logps, *rest)


def skip_ties(batch: Batch, cfg: Config) -> Batch:
    """Mask the rows whose advantage is 0, such as a tied group's, to save their forward and backward pass.

    That is valid only while the advantage multiplies every term of the loss.
    """
    if cfg.beta or cfg.entropy_coef or cfg.loss_type == "dppo" or not cfg.skip_tied_groups:
        return batch
    needed = batch.advantages != 0
    if not batch.loss_mask[needed].any():  # keep one row, so that the logs still have an entropy
        needed[batch.loss_mask.any(1).byte().argmax()] = True
    return replace(batch, loss_mask=batch.loss_mask & needed[:, None])


@out_of_memory("--per_device_train_batch_size")
def backward(
    model: Transformer, batch: Batch, cfg: Config, part: Part = WHOLE, ranks: Ranks = ALONE
) -> tuple[Batch, Tensor, Tensor, Loss]:
    """Backward: add the loss's gradient to the weights' `.grad`, one micro-batch at a time.

    A first pass stores its log-probs in the batch as π_old. The result is for the logs: the part's rows,
    their log-probs and entropies (NaN where skipped), and the loss.
    """
    rows = part.cut(batch)[part.index]  # by default, all of them
    share, total = batch[rows], torch.zeros((), dtype=torch.float64)
    seen = torch.zeros(2, *share.loss_mask.shape, dtype=torch.float64)
    # Rows with advantage 0 have no gradient. If you add a term that the advantage does not multiply, that
    # is no longer true: then run with --skip_tied_groups false.
    needed = skip_ties(share, cfg)
    with mode(model, "train"):
        lean = for_training(model)  # the same weights and .grad, faster and in less memory
        for where, b in micro_batches(needed, cfg.per_device_train_batch_size, ranks.rank, ranks.trainers):
            logps, entropy, _ = log_probs(lean, b.prompt_ids, b.completion_ids, cfg.temperature, **b.images())
            loss = batch_loss(logps, b, cfg).total
            if cfg.entropy_coef:  # a bonus: the mean over all tokens of the part, however it is split
                loss = loss - cfg.entropy_coef * entropy.sum() / (part.count * share.loss_mask.sum())
            torch.autograd.backward(part.scale * loss)  # the scale is 1 if an update is one whole batch
            total += part.scale * loss.detach()
            seen[0][where], seen[1][where] = logps.detach(), entropy.detach()
    logps, entropy = ranks.sum(seen).where(needed.loss_mask, math.nan)
    batch.old_logps[rows] = share.old_logps_or(logps)
    return share, logps, entropy, batch_loss(logps, needed, cfg)._replace(total=ranks.sum(total))


@out_of_memory("the number of trained weights, with --lora_r")
def clip_gradient(model: nn.Module, cfg: Config, loss: float = 0.0, ranks: Ranks = ALONE) -> float:
    """Sum the gradient over the ranks, and scale it down to max_grad_norm. Returns its norm before that."""
    trained = [p for p in model.parameters() if p.requires_grad and ranks.trains]
    for p in trained:  # AdamW would skip a weight with no gradient, but its momentum must still move it
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad
    grads = [p.grad for p in trained if p.grad is not None]
    ranks.sum_gradients(grads)
    total = nn.utils.get_total_norm(grads)
    norm = ranks.from_main(float(total))  # ranks may round differently, and must all scale alike
    if not math.isfinite(loss + norm):
        raise UserError(
            f"an update has loss {loss:g} and gradient norm {norm:g}, so it was not applied. "
            "Check the scale of the rewards, or lower --learning_rate or --beta."
        )
    if cfg.max_grad_norm:
        nn.utils.clip_grads_with_norm_(trained, cfg.max_grad_norm, total.fill_(norm))
    return norm


def learning_rate(cfg: Config, step: int, steps: int) -> float:
    """The rate of update `step`, from 0. As in TRL, a rise starts at 0, and "constant" has no rise."""
    warmup = math.ceil(cfg.warmup_steps * steps) if cfg.warmup_steps < 1 else int(cfg.warmup_steps)
    if step < warmup and cfg.lr_scheduler_type != "constant":
        return cfg.learning_rate * step / warmup
    done = (step - warmup) / max(1, steps - warmup)
    cosine, floor = (1 + math.cos(math.pi * done)) / 2, cfg.min_lr_rate
    decay = {"linear": 1 - done, "cosine": cosine, "cosine_with_min_lr": floor + (1 - floor) * cosine}
    return cfg.learning_rate * decay.get(cfg.lr_scheduler_type, 1.0)


@out_of_memory("the number of trained weights, with --lora_r")
def update(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Update: move the weights at this learning rate, and clear the gradient."""
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)  # reusing the memory is faster


def sync_reference(reference: nn.Module, model: nn.Module, cfg: Config) -> None:
    """Move the reference's weights a share of the way to the policy's."""
    for theirs, ours in zip(reference.parameters(), model.parameters(), strict=True):
        if theirs is not ours:
            theirs.detach().lerp_(ours.detach(), cfg.ref_model_mixup_alpha)


# ---------------------------------------------------------------------------- before the first step


def prepare(model: Transformer, demonstrations: Any, cfg: Config, ranks: Ranks = ALONE) -> list[float]:
    """Choose the weights to train, and warm the model up on the demonstrations. Returns each step's loss."""
    if cfg.sft_file:
        make_trainable(model, cfg, ranks.trains)  # adds LoRA, freezes a vision tower, sets the precision
        return warm_up(model, demonstrations, cfg.sft_learning_rate or 2e-5, cfg, ranks)
    # A tiny task's model is random, so its warm-up stands in for pretraining: the same whatever the options.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # rounding depends on the thread count, and torchrun changes that
    try:
        losses = warm_up(model, demonstrations, cfg.sft_learning_rate or 2e-3) if demonstrations else []
    finally:
        torch.set_num_threads(threads)
    make_trainable(model, cfg, ranks.trains)
    return losses


@out_of_memory("--per_device_train_batch_size")
def warm_up(
    model: Transformer,
    batches: Collection[list[dict[str, Any]]],
    rate: float = 2e-3,
    cfg: Config | None = None,
    ranks: Ranks = ALONE,
) -> list[float]:
    """Supervised learning: a step on each list of examples, as `collate` takes them. Returns the losses.

    A model that never earns a reward cannot start GRPO, because every group ties. So demonstrations come
    first. With `cfg`, the optimizer, the gradient's clip and the micro-batches are those of GRPO's updates.
    """
    optimizer = make_optimizer(model, cfg) if cfg else torch.optim.AdamW(model.parameters(), fused=True)
    losses, steps = [], len(batches)
    with mode(model, "train"):
        for step, examples in enumerate(batches):
            size = cfg.per_device_train_batch_size if cfg else len(examples)
            starts, lean = range(0, len(examples), size), for_training(model)
            packs = [collate(examples[n : n + size], padding_free=True) for n in starts]
            tokens = sum(int((next_token_targets(pack) >= 0).sum()) for pack in packs)
            total = torch.zeros(1, dtype=torch.float64)
            for pack in packs[ranks.rank :: ranks.trainers] if ranks.trains else ():
                pack |= {name: x.to(model.device) for name, x in pack.items() if isinstance(x, Tensor)}
                targets = next_token_targets(pack)  # -100 where nothing is trained
                hidden = lean(**{name: x for name, x in pack.items() if name != "labels"})
                loss = -lean.logps(hidden[targets >= 0], targets[targets >= 0])[0].sum() / tokens
                torch.autograd.backward(loss)
                total += loss.item()
            losses.append(float(ranks.sum(total)))
            if cfg:
                clip_gradient(model, cfg, losses[-1], ranks)
            # The rate rises for 20 steps (in a short run, a fifth), and falls to 0 over the last quarter.
            update(optimizer, rate * min(1, (step + 1) / min(20, steps / 5), 4 * (1 - step / steps)))
    return losses


@out_of_memory("the size of the model, or use --lora_r")
def make_reference(model: Transformer, cfg: Config, ranks: Ranks = ALONE) -> Transformer | None:
    """π_ref: a copy of the model as it is now, or None at beta 0. Weights that never move are shared."""
    shared = {id(p): p for p in model.parameters() if not (p.requires_grad and ranks.trains)}
    return copy.deepcopy(model, shared) if cfg.beta else None


def make_optimizer(model: nn.Module, cfg: Config) -> torch.optim.AdamW:
    """AdamW over the trained weights, with weight decay on the matrices only."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    betas = cfg.adam_beta1, cfg.adam_beta2
    return torch.optim.AdamW(groups, cfg.learning_rate, betas, cfg.adam_epsilon, fused=True)


# ---------------------------------------------------------------------------- evaluation


def _validate(
    model: Transformer, reference: Transformer | None, cfg: Config, ranks: Ranks, journal: Journal
) -> dict[str, Any]:
    """The stages of a step on every held-out row, without backward and update. Returns the record."""
    seed, size = f"{cfg.seed} eval {journal.step}", cfg.per_device_eval_batch_size
    state = journal.trainer_state
    evaluation = journal.evaluation()
    for task, rows in evaluation.batches():
        rollouts = roll_out(model, task, rows, seed, cfg, ranks, cfg.num_generations_eval)
        rollouts = score(rollouts, task, cfg, state, ranks)
        batch = weigh(rollouts, task, cfg)
        for group in batch.groups():  # each is weighed by itself, so that the eval batch size changes nothing
            alone = _advantages_and_weights(batch[group], cfg)
            batch.advantages[group], batch.weights[group], batch.kl_weights[group] = alone
        if reference:
            batch.ref_logps, _ = frozen_log_probs(reference, batch, size, cfg, ranks)
        logps, entropy = frozen_log_probs(model, batch, size, cfg, ranks)
        evaluation.add(rollouts, batch, logps, entropy, batch_loss(logps, batch, cfg))
        if cfg.eval_greedy:
            greedy = roll_out(model, task, rows, seed, cfg, ranks, n=1, greedy=True)
            evaluation.add_greedy(score(greedy, task, cfg, state, ranks))
    return journal.end_evaluation(evaluation)


def evaluate(cfg: Config, **arguments: Any) -> dict[str, Any]:
    """The evaluation record of a run with no updates. It takes `train`'s arguments, and saves no model."""
    with closing(
        train(replace(cfg, max_steps=0) if isinstance(cfg, Config) else cfg, **arguments)
    ) as records:
        if (record := next(records, None)) is None:
            raise UserError("there is nothing to evaluate: give eval_dataset, eval_file or eval_holdout")
        return record


def main(cfg: Config) -> None:
    """What `python grpo.py` does once its flags are read."""
    if cfg.explain:
        explain(cfg, globals())  # it calls the stages of this very file, edits included
    else:
        for _record in train(cfg):  # a tracker's log call would go here
            pass


if __name__ == "__main__":
    with exit_status():
        main(flags)
