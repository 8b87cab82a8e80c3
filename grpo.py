"""GRPO (Shao et al. 2024): sample a group of answers to a prompt, and move toward the better ones.

    (1) advantage   A_i = (R_i - mean R) / (std R + 1e-4)       over the rewards R of a group
    (2) ratio       ρ_it = π(y_it) / π_old(y_it)                for token t of completion i
    (3) policy      p_it = -min(ρ_it A_i, clip(ρ_it, 1 - ε, 1 + ε_high) A_i)
    (4) KL          k_it = e^u - u - 1, with u = log π_ref(y_it) - log π(y_it)
    (5) loss        L = Σ_it w_i (p_it + β k_it)                the weights w depend on `loss_type`

π is the policy being trained, π_old the one that sampled the tokens y, and π_ref the frozen starting model.
Defaults are TRL's, which depart from the paper: a mean over all tokens (DAPO), and β = 0.
Read `advantages`, `token_weights` and `grpo_loss`, then `train`. Files, flags and logs are in plaingrpo/.

Shapes: N rows (a row is one completion), T tokens in the longest completion.
"""

if __name__ == "__main__":  # first, so that --help and a bad flag need not wait for torch
    from plaingrpo._cli import run_command

    raise SystemExit(run_command())

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from plaingrpo import UserError
from plaingrpo._data import Data
from plaingrpo._evaluation import Evaluation
from plaingrpo._metrics import Tally
from plaingrpo._options import resolve
from plaingrpo._plan import Part
from plaingrpo._rollouts import Rollout, to_batch
from plaingrpo._run import Run, out_of_memory
from plaingrpo._start import open_run
from plaingrpo.collate import Batch, _micro_batches, _share_prompts, pad_batch
from plaingrpo.model import Transformer
from plaingrpo.sampler import sample


@dataclass(init=False, frozen=True)
class Config:
    """Every option. Each is also a flag, and its comment is its --help text."""

    # Model and data
    task: Literal["sort", "addition", "gsm8k", "shapes", "guess"] | None = None  # built in, with a recipe
    model: str | None = None  # a Hugging Face folder or hub name
    train_file: str | None = None  # JSONL, JSON, CSV, TSV, Parquet or hf://datasets/...
    eval_file: str | None = None  # held-out data
    eval_holdout: float = 0.0  # hold out this share of train_file (below 1), or this many rows
    prompt_column: str | None = None  # a dotted path, where detection is not enough
    answer_column: str | None = None  # a dotted path, where detection is not enough
    prompt_template: str | None = None  # builds the prompt from columns, as in "Make {target} from {nums}"
    system_prompt: str | None = None  # for chats that have none; "" also drops the template's own
    chat_template_kwargs: dict[str, Any] | None = None  # variables for the chat template, as JSON
    max_prompt_length: int | None = None  # cut longer prompts, keeping their end and the chat markers
    replay: str | None = None  # train on the groups in this rollouts.jsonl instead of sampling

    # Rewards
    reward: list[str] | None = None  # built-in names or file.py:function; by default, the row's answer
    reward_weights: list[float] | None = None  # one for each reward; by default all 1

    # Sampling
    num_generations: int = 8  # completions in a group
    max_completion_length: int = 512  # tokens
    temperature: float = 1.0  # for sampling, and in every log-prob
    top_k: int = 0  # sample from the k likeliest tokens; 0 is off
    top_p: float = 1.0  # sample from the likeliest tokens that hold this much probability
    stop_strings: list[str] | None = None  # text that ends a completion, beside the model's stop ids
    sampler_batch_size: int = 64  # completions decoded together; bounds the sampler's memory

    # Objective
    loss_type: Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo"] = "dapo"  # see token_weights
    scale_rewards: Literal["group", "batch", "none"] = "group"  # whose std divides the advantages
    importance_sampling_level: Literal["token", "sequence"] = "token"  # sequence is GSPO
    epsilon: float = 0.2  # the ratio is clipped below 1 - epsilon
    epsilon_high: float | None = None  # and above 1 + this (by default epsilon); cispo's cap (by default 5)
    delta: float | None = None  # caps the ratio for negative advantages too
    mask_truncated_completions: bool = False  # do not train on completions that were cut off
    beta: float = 0.0  # weight of the KL term; at 0 there is no reference model
    use_bias_correction_kl: bool = True  # multiply the KL term by the ratio, for the true KL gradient
    sync_ref_model: bool = False  # let the reference follow the policy
    ref_model_mixup_alpha: float = 0.6  # the policy's share in a sync
    ref_model_sync_steps: int = 512  # updates between syncs

    # Batches
    per_device_train_batch_size: int = 8  # completions in a micro-batch; bounds the update's memory
    gradient_accumulation_steps: int = 1  # micro-batches in an update
    steps_per_generation: int | None = None  # micro-batches sampled at once; by default, an update's worth
    generation_batch_size: int | None = None  # the same, counted in completions over all ranks
    num_iterations: int = 1  # passes over each generation batch
    num_train_epochs: float = 3.0  # passes over the prompts
    max_steps: int = -1  # updates, instead of epochs; 0 only evaluates
    shuffle_dataset: bool = True  # a new order of prompts in each epoch
    seed: int = 42  # for the order of prompts, the samples and new weights

    # Optimizer
    learning_rate: float = 1e-6  # of AdamW, at its peak
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"  # decay
    warmup_steps: float = 0.0  # updates over which the rate rises from 0; below 1, a share of the run
    adam_beta1: float = 0.9  # decay of the mean gradient
    adam_beta2: float = 0.999  # decay of the mean squared gradient
    adam_epsilon: float = 1e-8  # added to Adam's denominator
    weight_decay: float = 0.0  # on matrices, not on norms or biases
    max_grad_norm: float = 1.0  # 0 turns gradient clipping off

    # Evaluation
    eval_steps: float | None = None  # updates between evaluations, beside the first and the last
    num_generations_eval: int | None = None  # completions for each row; by default num_generations
    per_device_eval_batch_size: int = 8  # completions, rounded up to whole groups
    eval_greedy: bool = False  # also score one greedy completion for each row
    pass_threshold: float = 1.0  # the reward at which a completion counts as right in pass@k
    compute_metrics: str | None = None  # file.py:function that returns more evaluation metrics
    batch_eval_metrics: bool = False  # call it on each batch, with compute_result, to keep memory flat

    # The run folder
    output_dir: str | None = None  # by default a fresh folder under runs/
    resume: bool = False  # continue the run in output_dir
    logging_steps: float = 10  # updates in a metric record
    save_steps: float = 500  # updates between checkpoints; the last update is always saved
    save_total_limit: int | None = None  # keep only this many checkpoints
    disable_tqdm: bool = False  # no progress bar
    explain: bool = False  # print one step, stage by stage, and write nothing

    # Hardware and LoRA
    device: str | None = None  # by default cuda, then mps, then cpu
    dtype: Literal["float32", "float64", "bfloat16"] = "float32"  # bfloat16 keeps float32 weights
    activation_checkpointing: bool = False  # less memory in the update, for one more forward pass
    lora_r: int = 0  # train an adapter of this rank instead of the weights; 0 is off
    lora_alpha: float | None = None  # the adapter is scaled by alpha / r; by default 2 r
    lora_target_modules: list[str] | None = None  # such as q_proj v_proj; by default all seven projections

    # Images, episodes and ranks
    image_splitting: bool = False  # cut each image into up to 16 tiles and an overview
    train_vision_tower: bool = False  # the tower is frozen otherwise
    env: str | None = None  # file.py:function that answers each turn of an episode
    max_turns: int = 8  # turns in an episode
    sampler_ranks: int = 0  # under torchrun, this many ranks only sample
    sampler_dtype: Literal["float32", "float64", "bfloat16"] | None = None  # their precision, if not dtype
    ddp_timeout: int = 1800  # seconds that a rank waits for the others

    def __init__(self, **options: Any) -> None:
        """Options override a resumed run's or a task's recipe, which override the defaults above."""
        vars(self).update(resolve(options))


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


def advantages(rewards: Tensor, group: Tensor, scale_rewards: str = "group") -> Tensor:
    """Equation (1), in float64. Rows with equal `group` [N] are compared; a NaN reward is unscored.

    Rewards [1, 0, NaN] give [0.707, -0.707, 0]: the std divides by n - 1, and an unscored row gets 0.
    """
    if scale_rewards not in ("group", "batch", "none"):
        raise ValueError(f"scale_rewards must be 'group', 'batch' or 'none', not {scale_rewards!r}")
    centred, std = _centre(rewards.double(), group)
    if scale_rewards == "batch":
        _, std = _centre(rewards.double(), torch.zeros_like(group))
    return centred if scale_rewards == "none" else centred / (std + 1e-4)


def _centre(rewards: Tensor, group: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, its reward minus its group's mean, and its group's standard deviation."""
    scored, group = ~rewards.isnan(), group.unique(return_inverse=True)[1]

    def over_group(how: str, values: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_reduce(0, group, values, how, include_self=False)[group]

    n = over_group("sum", scored.double())
    # Measured from the group's best, equal rewards are exactly 0, and rounding cannot invent an advantage.
    behind = (rewards - over_group("amax", rewards.where(scored, -math.inf))).where(scored, 0)
    centred = (behind - over_group("sum", behind) / n).where(scored, 0)
    return centred, (over_group("sum", centred**2) / (n - 1).clamp(min=1)).sqrt()


def token_weights(mask: Tensor, cfg: Config) -> Tensor:
    """The w of equation (5): the weight [N] of each token of a row, from a whole batch's mask [N, T].

    The weights are fixed before the batch is split, so a micro-batch only adds its part of a sum.
    """
    lengths = mask.sum(1).double()
    N = len(lengths)
    if cfg.loss_type == "grpo":  # every completion weighs the same, so a long one's tokens weigh less
        return 1 / (N * lengths.clamp(min=1))
    if cfg.loss_type == "dr_grpo":  # a constant
        return torch.full_like(lengths, 1 / (N * cfg.max_completion_length))
    if cfg.loss_type == "bnpo":  # a mean of micro-batch means: the one type that depends on the split
        micro = lengths.split(cfg.per_device_train_batch_size)
        return torch.cat([1 / (len(micro) * n.sum().clamp(min=1)).expand(len(n)) for n in micro])
    return 1 / lengths.sum().clamp(min=1).expand(N)  # dapo and cispo: every token weighs the same


class Loss(NamedTuple):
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
) -> Loss:
    """Equations (2) to (5). Log-probs and the mask are [N, T]; advantages and weights are [N].

    Without `old_logps` the policy is the one that sampled. The ratio is then 1, but its gradient is that
    of log π, so this is REINFORCE. The clip acts only on samples that are used after the weights have moved.
    """
    mask, A = mask.bool(), advantages[:, None]
    logps = logps.where(mask, 0)  # mask before any exp, or junk outside the mask would reach the gradient
    log_ratio = logps - (logps.detach() if old_logps is None else old_logps.where(mask, 0))
    ratio = token_ratio = log_ratio.exp()  # (2)
    if cfg.importance_sampling_level == "sequence":  # GSPO: the geometric mean over the completion
        ratio = (log_ratio.sum(1) / mask.sum(1).clamp(min=1)).exp()[:, None].expand_as(logps)

    if cfg.loss_type == "cispo":  # the ratio is only a capped weight, so every token keeps a gradient
        low, high = 0.0, 5.0 if cfg.epsilon_high is None else cfg.epsilon_high
        policy = -ratio.detach().clamp(max=high) * A * logps
    else:
        low, high = 1 - cfg.epsilon, 1 + (cfg.epsilon if cfg.epsilon_high is None else cfg.epsilon_high)
        clipped = ratio.clamp(low, high)
        ratio = ratio if cfg.delta is None else ratio.clamp(max=cfg.delta)
        policy = -torch.minimum(ratio * A, clipped * A)  # (3)

    kl = torch.zeros_like(logps)
    if cfg.beta:
        if ref_logps is None:
            raise ValueError(f"beta is {cfg.beta}, so the loss needs ref_logps")
        u = ref_logps.where(mask, 0) - logps
        kl = u.exp() - u - 1  # (4)
        if cfg.use_bias_correction_kl:
            kl = kl * token_ratio

    total = (weights[:, None] * (policy + cfg.beta * kl)).where(mask, 0).sum()  # (5)
    return Loss(total, ratio, policy, kl, mask & (ratio < low) & (A < 0), mask & (ratio > high) & (A > 0))


# ---------------------------------------------------------------------------- the loops


def train(
    cfg: Config,
    *,
    reward: Sequence[Callable[..., Any]] | Callable[..., Any] = (),
    compute_metrics: Callable[..., dict[str, Any]] | None = None,
    env: Callable[..., Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Train, write the run folder, and yield each metric record. Functions stand in for their options."""
    with open_run(cfg, reward, compute_metrics, env) as run:
        cfg, plan, state = run.cfg, run.plan, run.state
        optimizer = _optimizer(run.model, cfg)
        run.restore(optimizer)
        if state.step == 0 and run.eval_data:
            yield run.log("eval", _evaluate(run, run.eval_data))

        while state.step < plan.steps:
            # A step: sample, reward and weigh (_generation_batch), backward (_accumulate), AdamW (_update).
            # By default it has one part, a whole new generation batch. Other batch flags cut a generation
            # batch into equal parts, and an update takes the next few (plaingrpo/_plan.py).
            parts, tally = plan.parts(state.step), Tally(cfg)
            for part in parts:
                if part.is_new:
                    state.batch = _generation_batch(run, part)
                rows = plan.cut(state.batch)[part.index]
                # The weights average over a generation batch; the scale makes them average over the update.
                scale = plan.parts_per_generation / len(parts)
                logps = _accumulate(run, state.batch[rows], scale, tally)
                state.batch.old_logps[rows] = state.batch[rows].old_logps_or(logps)  # for a later pass

            rate = _learning_rate(cfg, state.step, plan.steps)
            grad_norm = _update(run, optimizer, rate, tally.loss)
            run.count_update(tally, grad_norm, rate)  # state.step += 1

            if plan.is_due(cfg.logging_steps, state.step):
                yield run.log("train", state.take_record())
            if run.eval_data and plan.is_due(cfg.eval_steps, state.step):
                yield run.log("eval", _evaluate(run, run.eval_data))
            run.save_if_due(optimizer)
        run.finish()


def evaluate(cfg: Config, **functions: Any) -> dict[str, Any]:
    """The evaluation record of a run with no updates. It takes the same functions as `train`."""
    [record] = train(replace(cfg, max_steps=0), **functions)
    return record


def _evaluate(run: Run, data: Data) -> dict[str, Any]:
    """Score every held-out row once. Nothing here touches the weights or the training samples."""
    cfg, evaluation = run.cfg, Evaluation(run, data)
    for prompts in evaluation.batches():
        rollouts = _sample(run, data, prompts, run.plan.eval_generations, cfg.temperature, "eval")
        greedy = _sample(run, data, prompts, 1, 0.0, "eval") if cfg.eval_greedy else []
        batch = to_batch(rollouts, data, cfg.mask_truncated_completions)
        for rows in batch.groups():  # a group at a time, so that the eval batch size changes nothing
            batch.advantages[rows], batch.weights[rows] = _weigh(batch[rows], cfg)
        if run.reference:
            batch.ref_logps, _ = _forward(run, run.reference, batch, cfg.per_device_eval_batch_size)
        logps, entropy = _forward(run, run.model, batch, cfg.per_device_eval_batch_size)
        evaluation.tally.add_tokens(batch, logps, entropy, _loss(logps, batch, cfg), 1 / len(data))
        evaluation.add(rollouts, greedy, batch)
    return evaluation.result()


# ---------------------------------------------------------------------------- the stages of a step


def _sample(
    run: Run, data: Data, prompts: list[int], n: int, temperature: float, split: str
) -> list[Rollout]:
    """`n` scored rollouts for each of these rows of the data. Every rank gets them all."""
    step, how = run.state.step, replace(run.sampling, temperature=temperature)
    rollouts = run.ranks.sampling_share([Rollout(row, index) for row in prompts for index in range(n)])
    waiting = [(rollout, list(data.ids[rollout.row])) for rollout in rollouts]
    with mode(run.model, "eval"), out_of_memory("--sampler_batch_size"), run.timed_sampling():
        while waiting:  # once, unless an environment asks for another turn
            seeds = [f"{run.cfg.seed} {split} {step} {r.row} {r.index} {len(r.turns)}" for r, _ in waiting]
            images = data.images([rollout.row for rollout, _ in waiting])
            completions = sample(run.model, [ids for _, ids in waiting], seeds, how, **images)
            for (rollout, _), completion in zip(waiting, completions, strict=True):
                rollout.turns.append(completion)
            waiting = run.episodes.next_turns([rollout for rollout, _ in waiting], data)
    run.reward(rollouts, data)
    return run.ranks.gather_rollouts(rollouts, version=step)


def _generation_batch(run: Run, part: Part) -> Batch:
    """Sample (or replay) the next groups, and work out all that stays fixed while we train on them."""
    cfg, plan, data = run.cfg, run.plan, run.train_data
    prompts, size = plan.prompts(part.generation), cfg.per_device_train_batch_size
    if cfg.replay:
        rollouts = [rollout for row in prompts for rollout in data.recorded[row]]
    else:
        rollouts = _sample(run, data, prompts, cfg.num_generations, cfg.temperature, "train")
    batch = to_batch(rollouts, data, cfg.mask_truncated_completions)
    batch.advantages, batch.weights = _weigh(batch, cfg, plan.bnpo_order(part.generation, batch.loss_mask))
    run.count_generation(rollouts, batch)

    batch = pad_batch(batch, -len(batch) % plan.parts_per_generation, "train_batch")
    if run.reference:
        batch.ref_logps, _ = _forward(run, run.reference, batch, size)
    # Parts in this update get their old log-probs from their own training pass, before the weights move.
    for rows in plan.cut(batch)[part.left_in_update :]:  # parts that wait for a later update
        batch.old_logps[rows], _ = _forward(run, run.model, _mask_zero_advantages(batch[rows], cfg), size)
    return batch


def _weigh(batch: Batch, cfg: Config, order: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's advantage and token weight. `order` says which rows share a micro-batch, for bnpo."""
    last = batch.is_last_step  # all True without --env: each row is then a whole trajectory
    group = torch.cat([torch.full_like(rows, n) for n, rows in enumerate(batch.groups())])
    trajectory = last.cumsum(0) - last.long()  # all turns of a trajectory get its advantage
    A = advantages(batch.rewards[last], group[last], cfg.scale_rewards)[trajectory]
    order = torch.arange(len(batch)) if order is None else order
    return A, token_weights(batch.loss_mask[order], cfg)[order.argsort()]


def _mask_zero_advantages(batch: Batch, cfg: Config) -> Batch:
    """Without KL, an advantage of 0 means no gradient: mask such rows. They still count in the weights."""
    if cfg.beta:
        return batch
    needed = batch.advantages != 0
    if not batch.loss_mask[needed].any():
        needed[batch.loss_mask.any(1).byte().argmax()] = True  # one row keeps the entropy in the logs
    return replace(batch, loss_mask=batch.loss_mask & needed[:, None])


def _accumulate(run: Run, batch: Batch, scale: float, tally: Tally) -> Tensor:
    """Add the gradient of `scale` times these rows' loss. Returns their log-probs."""
    needed = _mask_zero_advantages(batch, run.cfg)
    logps, entropy = _forward(run, run.model, needed, run.cfg.per_device_train_batch_size, scale)
    tally.add_tokens(batch, logps, entropy, _loss(logps, needed, run.cfg), scale)
    return logps


def _forward(
    run: Run, model: Transformer, batch: Batch, size: int, loss_scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Log-probs and entropies [N, T], NaN outside the loss mask, from micro-batches of `size` rows.

    With `loss_scale`, each micro-batch also adds the gradient of its loss, times that factor.
    """
    results = torch.zeros(2, *batch.loss_mask.shape, dtype=torch.float64)
    flag = "--per_device_train_batch_size" + ("" if loss_scale else " or --per_device_eval_batch_size")
    with mode(model, "train" if loss_scale else "eval"), out_of_memory(flag):
        for rows, micro in _micro_batches(batch, size, run.ranks.rank, run.ranks.trainers):
            logps, entropy = _logps(model, micro, run.cfg.temperature)
            if loss_scale:
                torch.autograd.backward(loss_scale * _loss(logps, micro, run.cfg).total)
            results[0, rows], results[1, rows] = logps.detach(), entropy
    logps, entropy = run.ranks.sum(results).where(batch.loss_mask, math.nan)
    return logps, entropy


def _logps(model: Transformer, batch: Batch, temperature: float) -> tuple[Tensor, Tensor]:
    """One forward pass over the packed rows. The results [N, T] are small, so they go to float64."""
    inputs, predictors = _share_prompts(batch)
    inputs = {name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
    targets = torch.tensor([token for ids in batch.completion_ids for token in ids], device=model.device)
    logps, entropy = model.logps(model(**inputs)[0, predictors], targets, temperature)  # [all tokens] each
    real = torch.arange(batch.loss_mask.shape[1]) < torch.tensor([[len(ids)] for ids in batch.completion_ids])
    logps, entropy = (real.double().masked_scatter(real, x.cpu().double()) for x in (logps, entropy))
    return logps, entropy


def _loss(logps: Tensor, batch: Batch, cfg: Config) -> Loss:
    old_logps = batch.old_logps_or(logps.detach())
    return grpo_loss(logps, old_logps, batch.ref_logps, batch.advantages, batch.loss_mask, batch.weights, cfg)


def _optimizer(model: nn.Module, cfg: Config) -> torch.optim.AdamW:
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(cfg.adam_beta1, cfg.adam_beta2), eps=cfg.adam_epsilon, fused=True)


def _learning_rate(cfg: Config, step: int, steps: int) -> float:
    """The rate of update `step`, counted from 0. With a warm-up, the first update has rate 0, as in TRL."""
    warmup = math.ceil(cfg.warmup_steps * steps) if cfg.warmup_steps < 1 else int(cfg.warmup_steps)
    if step < warmup and cfg.lr_scheduler_type != "constant":
        return cfg.learning_rate * step / warmup
    done = (step - warmup) / max(1, steps - warmup)
    decay = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return cfg.learning_rate * decay.get(cfg.lr_scheduler_type, 1.0)


def _update(run: Run, optimizer: torch.optim.Optimizer, rate: float, loss: float) -> float:
    """Clip the gradient and step, even if it is zero. Returns its norm before clipping."""
    cfg, step = run.cfg, run.state.step + 1
    grads = run.gradients()  # summed over the ranks; zeros where no row reached a weight
    norm = run.ranks.from_main(float(nn.utils.get_total_norm(grads)))
    if not math.isfinite(loss + norm):
        raise UserError(
            f"update {step} has loss {loss:g} and gradient norm {norm:g}, so it was not applied. "
            "Check the scale of the rewards, or lower --learning_rate or --beta."
        )
    if 0 < cfg.max_grad_norm < norm + 1e-6:
        for grad in grads:
            grad *= cfg.max_grad_norm / (norm + 1e-6)
    for group in optimizer.param_groups:
        group["lr"] = rate
    with out_of_memory("the number of trained weights, with --lora_r"):
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)

    if run.reference and cfg.sync_ref_model and step % cfg.ref_model_sync_steps == 0:
        for theirs, ours in zip(run.reference.parameters(), run.model.parameters(), strict=True):
            theirs.detach().lerp_(ours.detach(), cfg.ref_model_mixup_alpha)
    run.ranks.send_weights(run.model, version=step)
    return norm


def main(cfg: Config) -> None:
    """What `python grpo.py` does once its flags are read."""
    if cfg.explain:
        from plaingrpo._explain import explain

        explain(cfg)
    else:
        for _record in train(cfg):  # a tracker's log call would go here
            pass
