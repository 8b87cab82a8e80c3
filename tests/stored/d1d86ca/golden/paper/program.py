"""GRPO (Shao et al. 2024): sample a group of completions for a prompt, and move toward the better ones.

    (1) advantage   A_i = (R_i - mean R) / (std R + 1e-4)       over the rewards R of a group
    (2) ratio       ρ_it = π(y_it) / π_old(y_it)                for token t of completion i
    (3) policy      p_it = -min(ρ_it A_i, clip(ρ_it, 1 - ε, 1 + ε_high) A_i)
    (4) KL          k_it = ρ_it (e^u - u - 1), with u = log π_ref(y_it) - log π(y_it)
    (5) loss        L = Σ_it w_i (p_it + β k_it)                with w = 1 / (tokens in the batch)

π is the policy being trained, π_old the one that sampled the tokens y, and π_ref a frozen copy from before
the first update. The advantage says how much better a completion did than the others for its prompt.

By default each batch is used once and β is 0. Then ρ is 1, and the gradient is simply -Σ w A ∇log π: make
the tokens of the better completions likelier, and those of the worse ones less so. The clip, with ε and
ε_high at 0.2, limits how far a batch can move π if it is used again. The KL term keeps π near π_ref.

These defaults are those of TRL, Hugging Face's trainer. The paper has no ρ in (4), has β = 0.04, and weighs
completions equally where we weigh tokens. --like paper gives that, from plaingrpo/variants.py.

With no options, a tiny model learns to sort digits, for a reward of 1 if it is right and 0 if not. A random
model is never right, so no completion would be better than another. So 250 supervised steps come first
(`warm_up`). Then come 250 updates, each on 32 prompts × 8 completions. --explain prints one of them.

Read `train`, then the objective, then the stages of a step. The rest is optional. To change something, run
an edited copy of this file. The options are in plaingrpo/config/.

Words: a row is a line of the data, with one prompt. A rollout is one attempt at it: one completion, unless
an environment replies and makes it an episode of several. A group is the attempts that are compared.
A batch is the groups that are sampled together. A step, or update, trains on a part of it, by default all.
The model reads that in micro-batches, to save memory.
Shapes: N completions, T tokens in the longest.
"""

from plaingrpo.command import exit_status, read_flags
from plaingrpo.config import Config as Config
from plaingrpo.config import check_options

# To add an option, subclass Config here, under the same name and with @dataclass(frozen=True).
# Each new field becomes a flag.

if __name__ == "__main__":  # before the other imports, so that --help and a typo do not wait for torch
    flags = read_flags(Config)

import math
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from plaingrpo import UserError, out_of_memory, supervised, variants
from plaingrpo.collate import (
    Batch,
    Rollout,
    groups_of,
    pad_batch,
    per_token,
    prefix_tree,
    to_batch,
)
from plaingrpo.data import Task, open_tasks
from plaingrpo.journal import Journal, explain
from plaingrpo.model import Transformer
from plaingrpo.models import Chat, Loaded, open_model
from plaingrpo.plan import WHOLE, Part, Plan
from plaingrpo.plan import learning_rate as learning_rate
from plaingrpo.ranks import ALONE, Ranks, join_ranks
from plaingrpo.sampler import Memory, Sampling, sample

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

    Three helpers can be read past. The `journal` keeps logs and checkpoints, and changes no number. `ranks`
    shares the work among torchrun's processes, and otherwise does nothing. The `plan` shuffles the rows, and
    by default gives each step one `part`: a new batch, whole. Flags can cut a batch up, or use it again.
    """
    with join_ranks(cfg) as ranks, Journal(cfg, ranks, __file__) as journal:
        cfg = cfg.for_ranks(ranks.trainers)
        policy, chat = open_model(cfg, model, ranks)  # the chat turns text into ids, and back
        task, held_out = open_tasks(
            cfg, chat, train_dataset, eval_dataset, reward, compute_metrics, env, tools
        )  # a task holds the rows and the reward functions
        plan = Plan(cfg, task.epoch_size, ranks.trainers, task.recorded_groups)
        journal.open(cfg, plan, policy, task, held_out)
        journal.add_warm_up(prepare(policy, journal.demonstrations(), cfg, ranks))
        reference = make_reference(policy, cfg, ranks)
        optimizer = make_optimizer(policy, cfg)
        batch = journal.restore(reference, optimizer)  # on --resume: the model, and a batch still in use
        if journal.evaluation_is_due:
            yield _validate(policy, reference, cfg, ranks, journal)

        for step in range(journal.step, plan.steps):
            for part in plan.parts(step):
                if part.is_new:
                    seed = f"{cfg.seed} train {step}"
                    state = journal.trainer_state  # the run's progress, for reward functions that ask
                    rollouts = roll_out(policy, task, plan.prompts(part.generation), seed, cfg, ranks)
                    rollouts = score(rollouts, task, cfg, state, ranks)
                    if cfg.dynamic_sampling:
                        rollouts = replace_ties(policy, rollouts, task, seed, cfg, state, ranks)
                    batch = weigh(rollouts, task, cfg, part)
                    journal.add_rollouts(rollouts, batch)
                    batch = add_frozen_log_probs(policy, reference, batch, cfg, part, ranks)
                trained, logps, entropy, loss = backward(policy, batch, cfg, part, ranks)
                journal.add_tokens(trained, logps, entropy, loss)
            norm = clip_gradient(policy, cfg, journal.loss, ranks)
            rate = learning_rate(cfg, step, plan.steps)
            with journal.updating(batch, norm, rate):  # so that no checkpoint holds half an update
                update(optimizer, rate)
                if reference and cfg.sync_ref_model and (step + 1) % cfg.ref_model_sync_steps == 0:
                    sync_reference(reference, policy, cfg)

            ranks.send_weights(policy, step + 1)
            yield from journal.records()
            if journal.evaluation_is_due:
                yield _validate(policy, reference, cfg, ranks, journal)
        journal.finish()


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
    """Equation (1), in float64. Rewards [N] with equal `group` [N] are compared; NaN means unscored.

    Rewards [1, 0, NaN] give [0.707, -0.707, 0]: the std divides by n - 1, and what is unscored gets 0.
    """
    check_options(scale_rewards=scale_rewards, baseline=baseline, std_type=std_type, std_epsilon=std_epsilon)
    rewards = rewards.double()
    if (scale_rewards, baseline, std_type) != ("group", "mean", "sample"):
        return variants.other_advantages(rewards, group, scale_rewards, baseline, std_type, std_epsilon)

    A = torch.zeros_like(rewards)
    for label in group.unique():
        members = (group == label) & ~rewards.isnan()
        R = rewards[members]
        if len(R.unique()) > 1:  # where all tie, none is better, and A stays 0
            A[members] = (R - R.mean()) / (R.std() + std_epsilon)  # (1)
    return A


def token_weights(mask: Tensor, cfg: Config, normalizer: str | None = None) -> Tensor:
    """The w of equation (5), [N], from a whole batch's mask [N, T]. A completion's tokens share one weight.

    w is fixed before the batch is cut into micro-batches, so each of those only adds its part of a sum.
    """
    check_options(normalizer=normalizer)
    lengths = mask.sum(1).double()
    normalizer = normalizer or cfg.normalizer_in_use
    if normalizer != "token":
        return variants.WEIGHTS[normalizer](lengths, cfg)
    return torch.ones_like(lengths) / lengths.sum().clamp(min=1)


class Loss(NamedTuple):
    """The loss, and for the logs its terms at each token."""

    total: Tensor  # a scalar; the rest are [N, T], and mean nothing outside the mask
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
    """Equations (2) to (5). Log-probs and the mask are [N, T]; advantages and weights [N] or [N, T].

    On fresh samples π_old is π, but as a constant. The ratio is then 1, and its gradient is that of log π:
    ∇ exp(log π - constant) = ρ ∇log π. So this is the plain policy gradient, and the clip does nothing.
    If you add a term that A does not multiply, see `skip_ties`.
    """
    if cfg.beta and ref_logps is None:
        raise ValueError(f"beta is {cfg.beta}, so the loss needs ref_logps")
    mask = mask.bool()
    logps = logps.where(mask, 0)  # mask before any exp, or junk outside the mask would reach the gradient
    old = logps.detach() if old_logps is None else old_logps.where(mask, 0)
    ref = ref_logps.where(mask, 0) if cfg.beta and ref_logps is not None else logps  # at β = 0, no KL
    A = per_token(advantages, mask, "advantages")
    w = per_token(weights, mask, "weights")
    w_kl = variants.weights_of_kl(w, kl_weights, mask, cfg)  # by default, w
    low = 1 - cfg.epsilon
    high = 1 + (cfg.epsilon if cfg.epsilon_high is None else cfg.epsilon_high)

    ratio = (logps - old).exp()  # (2)
    policy = -torch.minimum(ratio * A, ratio.clamp(low, high) * A)  # (3)
    u = ref - logps
    kl = ratio * (u.exp() - u - 1)  # (4)
    terms = variants.Terms(ratio, policy, kl, (ratio < low) & (A < 0), (ratio > high) & (A > 0))

    # Another trainer's objective replaces whole terms here. By default they all come back as they are.
    terms = variants.other_terms(terms, variants.Tokens(logps, old, ref, sampler_logps, A, mask), cfg)

    total = (w * terms.policy + cfg.beta * w_kl * terms.kl).where(mask, 0).sum()  # (5)
    return Loss(
        total, terms.ratio, terms.policy, terms.kl, mask & terms.clipped_low, mask & terms.clipped_high
    )


# ---------------------------------------------------------------------------- the stages of a step


@out_of_memory("--sampler_batch_size")  # if memory runs out, the error says to lower this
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
    """Sample: a group of `n` rollouts (by default num_generations) for each of these rows of the data."""
    if task.recorded_groups:  # --replay reads them from a file
        return task.recorded(rows)
    rollouts = []
    for place, row in enumerate(rows):
        repeat = list(rows[:place]).count(row)  # a row that comes again gets a group of its own
        rollouts += [Rollout(row, index, repeat=repeat) for index in range(n or cfg.num_generations)]
    rollouts = ranks.share(rollouts)
    task.images([rollout.row for rollout in rollouts])  # reads them all now, and keeps them for this step
    how = _sampling(cfg, task.chat, 0 if greedy else cfg.temperature)
    model = ranks.for_sampling(model)
    memory = Memory()
    with mode(model, "eval"):
        for start in range(0, len(rollouts), how.batch_size):
            waiting = rollouts[start : start + how.batch_size]
            while waiting:  # once, unless an environment replies and so asks for another turn
                prompts = [task.prompt(rollout) for rollout in waiting]
                seeds = [f"{seed} {r.group} {r.index} {len(r.turns)}" for r in waiting]
                images = task.images([rollout.row for rollout in waiting])
                completions = sample(model, prompts, seeds, how, memory, **images)
                for rollout, completion in zip(waiting, completions, strict=True):
                    rollout.turns.append(completion)
                waiting = [rollout for rollout in waiting if task.ask_environment(rollout)]
    return rollouts


def score(
    rollouts: list[Rollout], task: Task, cfg: Config, trainer_state: Any = None, ranks: Ranks = ALONE
) -> list[Rollout]:
    """Score: a reward is the weighted sum of the reward functions' scores, or None if none gave one."""
    if task.recorded_groups:  # a replay has its rewards
        return rollouts
    for rollout, scores in zip(rollouts, task.scores(rollouts, trainer_state), strict=True):
        weights = cfg.reward_weights or [1.0] * len(scores)
        given = [weight * x for weight, x in zip(weights, scores.values(), strict=True) if x is not None]
        rollout.scores = scores
        rollout.reward = sum(given) if given else None
    return ranks.gather_rollouts(rollouts)


def weigh(rollouts: list[Rollout], task: Task, cfg: Config, part: Part = WHOLE) -> Batch:
    """Weigh: make a batch of the completions, and give each its advantage and its tokens' weight."""
    rows = [rollout.row for rollout in rollouts]
    batch = to_batch(rollouts, **task.images(rows))
    if cfg.mask_truncated_completions:  # their rewards still count in their group's mean
        turns = [turn for rollout in rollouts for turn in rollout.turns]
        batch.loss_mask[[turn.finish_reason == "length" for turn in turns]] = False

    rewards = batch.rewards[batch.is_last_step]  # one for each rollout
    group = torch.tensor([rollout.group for rollout in rollouts])
    A = advantages(rewards, group, cfg.scale_rewards, cfg.baseline, cfg.std_type, cfg.std_epsilon)
    batch.advantages = A[batch.trajectory_ids]  # every turn of an episode gets the episode's
    batch.weights = token_weights(batch.loss_mask, cfg)

    variants.reweigh(batch, rollouts, cfg, part, advantages, token_weights)  # by default, changes neither
    return batch


def add_frozen_log_probs(
    model: Transformer,
    reference: Transformer | None,
    batch: Batch,
    cfg: Config,
    part: Part = WHOLE,
    ranks: Ranks = ALONE,
) -> Batch:
    """A new batch with log π_ref and log π_old, which get no gradient. By default it adds neither.

    π_ref is needed only if β > 0, and π_old only for the parts that a later update will train on.
    """
    batch = pad_batch(batch, -len(batch) % part.count, "train_batch")  # so that it cuts into equal parts
    size = cfg.per_device_train_batch_size
    if reference:
        batch.ref_logps, _ = frozen_log_probs(reference, batch, size, cfg, ranks)
    # This update's parts get π_old for free in `backward`. Later ones need it now, before the model moves.
    parts_of_later_updates = part.cut(batch)[part.left_in_update :]
    for later in parts_of_later_updates:
        batch.old_logps[later], _ = frozen_log_probs(model, skip_ties(batch[later], cfg), size, cfg, ranks)
    return batch


@out_of_memory("--per_device_train_batch_size")
def backward(
    model: Transformer, batch: Batch, cfg: Config, part: Part = WHOLE, ranks: Ranks = ALONE
) -> tuple[Batch, Tensor, Tensor, Loss]:
    """Backward: add the loss's gradient to the parameters' `.grad`, one micro-batch `b` at a time.

    On its first use of a batch it also stores the log-probs there, as π_old for any later use. The result is
    only for the logs: the completions, their log-probs and entropies (NaN if skipped), and the loss's terms.
    """
    indices = part.cut(batch)[part.index]  # by default, all completions
    trained = batch[indices]
    needed = skip_ties(trained, cfg)
    total = torch.zeros((), dtype=torch.float64)
    all_logps = torch.zeros(trained.loss_mask.shape, dtype=torch.float64)
    all_entropy = torch.zeros_like(all_logps)
    with mode(model, "train"):
        for place, b in ranks.micro_batches(model, needed, cfg.per_device_train_batch_size):
            logps, entropy, _ = log_probs(
                model, b.prompt_ids, b.completion_ids, cfg.temperature, **b.images()
            )
            loss = batch_loss(logps, b, cfg).total
            if cfg.entropy_coef:  # a bonus for the mean entropy, however the tokens are split
                loss = loss - cfg.entropy_coef * entropy.sum() / (part.count * trained.loss_mask.sum())
            loss = part.scale * loss  # by default, 1
            loss.backward()
            total += loss.detach()
            all_logps[place] = logps.detach()
            all_entropy[place] = entropy.detach()
    logps = ranks.sum(all_logps).where(needed.loss_mask, math.nan)
    entropy = ranks.sum(all_entropy).where(needed.loss_mask, math.nan)
    batch.old_logps[indices] = trained.old_logps_or(logps)
    return trained, logps, entropy, batch_loss(logps, needed, cfg)._replace(total=ranks.sum(total))


def log_probs(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    temperature: float = 1.0,
    **images: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """log π and the entropy at each completion token, and the mask of those tokens.

    All are [N, T] on the CPU. The first two are float64, are 0 outside the mask, and have gradients.
    """
    if len(prompts) != len(completions) or not min(map(len, prompts), default=0) or not temperature > 0:
        raise ValueError("give one prompt for each completion, none of them empty, and a temperature above 0")
    # A completion's last token predicts nothing, so the model need not read it.
    sequences = [[*prompt, *ids[:-1]] for prompt, ids in zip(prompts, completions, strict=True)]
    # The model reads one pack: all sequences end to end, with a group's prompt only once.
    # A sequence's path lists where its tokens stand in the pack.
    inputs, paths = prefix_tree(sequences, **images)
    input_ids = inputs.pop("input_ids").to(model.device)
    position_ids = inputs.pop("position_ids").to(model.device)
    hidden = model(input_ids, position_ids, **inputs)[0]  # [tokens in the pack, hidden size]

    # Each completion token is predicted at the token before it.
    before: list[int] = []
    targets: list[int] = []
    for prompt, ids, path in zip(prompts, completions, paths, strict=True):
        before += path[len(prompt) - 1 :][: len(ids)]
        targets += ids
    hidden = hidden.index_select(0, input_ids.new_tensor(before))
    logps, entropy = model.logps(hidden, input_ids.new_tensor(targets), temperature)

    lengths = torch.tensor([len(ids) for ids in completions])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    zeros = torch.zeros(mask.shape, dtype=torch.float64)
    logps = zeros.masked_scatter(mask, logps.cpu().double())
    entropy = zeros.masked_scatter(mask, entropy.cpu().double())
    return logps, entropy, mask


def batch_loss(logps: Tensor, batch: Batch, cfg: Config) -> Loss:
    """`grpo_loss` of these log-probs, with everything else taken from the batch."""
    old_logps = batch.old_logps_or(logps.detach())
    return grpo_loss(
        logps,
        old_logps,
        batch.ref_logps,
        batch.advantages,
        batch.loss_mask,
        batch.weights,
        cfg,
        batch.sampler_logps,
        batch.kl_weights,
    )


def skip_ties(batch: Batch, cfg: Config) -> Batch:
    """Mask the completions with advantage 0, such as a tied group's. They have no gradient, so need no pass.

    That holds only while the advantage multiplies every term. Otherwise, give --skip_tied_groups false.
    """
    if cfg.beta or cfg.entropy_coef or cfg.loss_type == "dppo" or not cfg.skip_tied_groups:
        return batch
    needed = per_token(batch.advantages, batch.loss_mask, "advantages").any(1)
    if not batch.loss_mask[needed].any():  # keep the first, so that the logs still have an entropy
        needed[batch.loss_mask.any(1).nonzero()[:1]] = True
    return replace(batch, loss_mask=batch.loss_mask & needed[:, None])


@out_of_memory("the number of trained weights, with --lora_r")
def clip_gradient(model: nn.Module, cfg: Config, loss: float = 0.0, ranks: Ranks = ALONE) -> float:
    """Scale the gradient down to max_grad_norm. Returns its norm before that."""
    trained = [p for p in model.parameters() if p.requires_grad and ranks.trains]
    grads = []
    for p in trained:
        if p.grad is None:  # AdamW would skip this parameter, but its momentum must still move it
            p.grad = torch.zeros_like(p)
        grads.append(p.grad)
    ranks.sum_gradients(grads)
    norm = ranks.agree_on(nn.utils.get_total_norm(grads))
    if not math.isfinite(loss + norm):
        raise UserError(
            f"an update has loss {loss:g} and gradient norm {norm:g}, so it was not applied. "
            "Check the scale of the rewards, or lower --learning_rate or --beta."
        )
    if cfg.max_grad_norm and grads:
        nn.utils.clip_grads_with_norm_(trained, cfg.max_grad_norm, torch.tensor(norm, dtype=grads[0].dtype))
    return norm


@out_of_memory("the number of trained weights, with --lora_r")
def update(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """Update: move the parameters at this learning rate, and clear the gradient."""
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)  # reusing the memory is faster


# ---------------------------------------------------------------------------- before the first step


def make_optimizer(model: nn.Module, cfg: Config) -> torch.optim.AdamW:
    """AdamW over the trained parameters, with weight decay on the matrices only."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    betas = (cfg.adam_beta1, cfg.adam_beta2)
    return torch.optim.AdamW(groups, cfg.learning_rate, betas, cfg.adam_epsilon, fused=True)


@out_of_memory("the size of the model, or use --lora_r")
def make_reference(model: Transformer, cfg: Config, ranks: Ranks = ALONE) -> Transformer | None:
    """π_ref: a copy of the model as it is now, or None at β = 0. Frozen parameters are shared."""
    shared = {id(p): p for p in model.parameters() if not (p.requires_grad and ranks.trains)}
    return ranks.deepcopy(model, shared) if cfg.beta else None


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


def prepare(model: Transformer, demonstrations: Any, cfg: Config, ranks: Ranks = ALONE) -> list[float]:
    """Choose the parameters to train, and warm up on any demonstrations. Returns each step's loss."""
    return supervised.prepare(model, demonstrations, cfg, ranks, warm_up)


@out_of_memory("--per_device_train_batch_size")
def warm_up(
    model: Transformer,
    batches: Collection[list[dict[str, Any]]],
    rate: float = 2e-3,
    cfg: Config | None = None,
    ranks: Ranks = ALONE,
) -> list[float]:
    """Supervised learning: a step on each list of examples, as `collate` takes them. Returns the losses."""
    with mode(model, "train"):
        return supervised.train(model, batches, rate, cfg, ranks, make_optimizer, clip_gradient, update)


# ---------------------------------------------------------------------------- evaluation


def _validate(
    model: Transformer, reference: Transformer | None, cfg: Config, ranks: Ranks, journal: Journal
) -> dict[str, Any]:
    """The stages of a step on every held-out row, without backward and update. Returns the record."""
    seed = f"{cfg.seed} eval {journal.step}"
    size = cfg.per_device_eval_batch_size
    evaluation = journal.evaluation()
    for task, rows in evaluation.batches():
        rollouts = roll_out(model, task, rows, seed, cfg, ranks, cfg.num_generations_eval)
        rollouts = score(rollouts, task, cfg, journal.trainer_state, ranks)
        batch = weigh(rollouts, task, cfg)
        for indices, group in zip(batch.groups(), groups_of(rollouts), strict=True):
            batch[indices] = weigh(group, task, cfg)  # alone, so that the batch's size changes no number
        if reference:
            batch.ref_logps, _ = frozen_log_probs(reference, batch, size, cfg, ranks)
        logps, entropy = frozen_log_probs(model, batch, size, cfg, ranks)
        evaluation.add(rollouts, batch, logps, entropy, batch_loss(logps, batch, cfg))
        if cfg.eval_greedy:
            greedy = roll_out(model, task, rows, seed, cfg, ranks, n=1, greedy=True)
            evaluation.add_greedy(score(greedy, task, cfg, journal.trainer_state, ranks))
    return journal.end_evaluation(evaluation)


@out_of_memory("--per_device_train_batch_size or --per_device_eval_batch_size")
def frozen_log_probs(
    model: Transformer, batch: Batch, size: int, cfg: Config, ranks: Ranks = ALONE
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropies [N, T] with no gradient, `size` rollouts at a time. NaN outside the mask."""
    all_logps = torch.zeros(batch.loss_mask.shape, dtype=torch.float64)
    all_entropy = torch.zeros_like(all_logps)
    with mode(model, "eval"):
        for place, b in ranks.micro_batches(model, batch, size):
            logps, entropy, _ = log_probs(
                model, b.prompt_ids, b.completion_ids, cfg.temperature, **b.images()
            )
            all_logps[place] = logps
            all_entropy[place] = entropy
    logps = ranks.sum(all_logps).where(batch.loss_mask, math.nan)
    entropy = ranks.sum(all_entropy).where(batch.loss_mask, math.nan)
    return logps, entropy


def evaluate(cfg: Config, **arguments: Any) -> dict[str, Any]:
    """The evaluation record of a run with no updates. It takes `train`'s arguments, and saves no model."""
    if isinstance(cfg, Config):  # `train` refuses anything else
        cfg = replace(cfg, max_steps=0)
        arguments["model"] = supervised.untouched(arguments.get("model"), cfg)  # evaluating trains nothing
    with closing(train(cfg, **arguments)) as records:
        for record in records:
            return record
        raise UserError("there is nothing to evaluate: give eval_dataset, eval_file or eval_holdout")


# ---------------------------------------------------------------------------- off by default


def replace_ties(
    model: Transformer,
    rollouts: list[Rollout],
    task: Task,
    seed: str,
    cfg: Config,
    trainer_state: Any = None,
    ranks: Ranks = ALONE,
) -> list[Rollout]:
    """Dynamic sampling (DAPO): a tied group teaches nothing, so one on another row takes its place."""
    if task.recorded_groups:  # a replay holds the groups that were kept
        return rollouts

    def attempt(rows: list[int]) -> list[Rollout]:
        return score(roll_out(model, task, rows, seed, cfg, ranks), task, cfg, trainer_state, ranks)

    return variants.dynamic_sampling(rollouts, attempt, len(task), seed, cfg)


def sync_reference(reference: nn.Module, model: nn.Module, cfg: Config) -> None:
    """Move the reference's parameters a share of the way to the policy's."""
    for theirs, ours in zip(reference.parameters(), model.parameters(), strict=True):
        if theirs is not ours:
            theirs.detach().lerp_(ours.detach(), cfg.ref_model_mixup_alpha)


# ---------------------------------------------------------------------------- the command


def main(cfg: Config) -> None:
    """What `python grpo.py` does once its flags are read."""
    if cfg.explain:
        explain(cfg, globals())  # prints one step, from the stages of this very file
    else:
        for _record in train(cfg):  # a tracker's log call would go here
            pass


if __name__ == "__main__":
    with exit_status():
        main(flags)
