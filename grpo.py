"""GRPO (Shao et al. 2024): sample a group of completions for a prompt, and move toward the better ones.

    (1) advantage   A_i = (R_i - mean R) / (std R + 1e-4)       over the rewards R of a group
    (2) ratio       ρ_it = π(y_it) / π_old(y_it)                for token t of completion i
    (3) policy      p_it = -min(ρ_it A_i, clip(ρ_it, 1 - ε, 1 + ε_high) A_i)
    (4) KL          k_it = ρ_it (e^u - u - 1), with u = log π_ref(y_it) - log π(y_it)
    (5) loss        L = Σ_it w_i (p_it + β k_it)                with w = 1 / (tokens in the batch)

π is the policy being trained, π_old the one that sampled the tokens y, and π_ref a frozen copy from before
the first update. The advantage says how much better a completion did than the others for its prompt.

By default each batch is used once and β is 0. Then ρ is 1, and the gradient is simply -Σ w A ∇log π: make
the tokens of the better completions likelier, and those of the worse ones less so. The clip limits how far
a batch can move π if it is used again. The KL term keeps π near π_ref.

These are the formulas of TRL, Hugging Face's trainer. The paper differs in three ways. Its β is 0.04. It
weighs completions equally, where we weigh tokens. And it lacks the ρ in (4), which corrects for tokens that
π_old has drawn, and so makes the gradient that of each token's KL.

`python grpo.py` teaches a tiny model to sort digits, and needs only the three files beside it. Read `train`
first, then the objective, then the stages in `Policy`. The plaingrpo package builds on these files, by
subclassing. It adds flags, checkpoints, images and episodes of several turns, for which they leave room.

Words: a row is one prompt of the task. A rollout is one attempt at a row. Here it has one turn, which is
a completion. A group is the attempts that are compared, and a batch the groups that are sampled together.
A step makes one update, from one or more portions of a batch. By default a portion is a whole batch.
The model reads a portion in micro-batches, to save memory.
Shapes: N completions, T tokens in the longest.
"""

import os
import sys
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run, under TRL's names. The package makes a flag of each, also of yours."""

    max_steps: int  # updates to make
    seed: int = 42

    num_generations: int = 8  # completions in a group
    max_completion_length: int = 512  # in tokens
    temperature: float = 1.0
    sampler_batch_size: int = 64  # completions that are written at once; it changes only the rounding

    per_device_train_batch_size: int = 8  # completions in a micro-batch
    gradient_accumulation_steps: int = 1  # micro-batches in an update; raise it as you lower their size
    generation_batch_size: int | None = None  # completions in a batch; by default, those of one update
    num_iterations: int = 1  # how often each batch is used

    std_epsilon: float = 1e-4  # added to the std in (1)
    epsilon: float = 0.2  # how far ρ may fall before (3) clips it
    epsilon_high: float | None = None  # how far it may rise; by default, epsilon
    beta: float = 0.0  # the weight of the KL term in (5)

    learning_rate: float = 1e-6
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0 turns the gradient's clip off

    eval_steps: int | None = None  # updates between evaluations; there is always one before and one after
    num_generations_eval: int | None = None  # by default, num_generations


# What `python grpo.py` runs. Each update is on 256 completions: 32 prompts, with a group of 8 for each.
SORT = Config(
    max_steps=250,
    max_completion_length=6,  # four digits, the end, and one to spare
    sampler_batch_size=1024,
    per_device_train_batch_size=256,
    learning_rate=5e-4,
    eval_steps=50,
    num_generations_eval=4,
)

# With a flag, or under torchrun, the plaingrpo package sets the run up, and then calls `train` in this file.
# This stands before the other imports so that --help need not wait for torch.
if __name__ == "__main__" and (sys.argv[1:] or "WORLD_SIZE" in os.environ):
    try:
        from plaingrpo.__main__ import run_script
    except ModuleNotFoundError:
        print("Flags and torchrun need the plaingrpo package: `pip install .` in its clone.", file=sys.stderr)
        sys.exit(2)
    sys.exit(run_script(__file__))

import copy
import math
import random
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor, nn

from collate import (
    Batch,
    Example,
    Place,
    Portion,
    Rollout,
    Schedule,
    collate,
    micro_batches,
    new_groups,
    next_token_targets,
    per_token,
    prefix_tree,
    to_batch,
)
from model import ModelConfig, Transformer, randomize
from sampler import Sampling, sample

Record = dict[str, Any]  # what an update or an evaluation has measured, by name

# ---------------------------------------------------------------------------- the loop


def train(policy: "Policy", task: "Task", held_out: "Task", schedule: Schedule) -> Iterator[Record]:
    """Train the policy in place. Yields a record after each update and each evaluation.

    The schedule, in collate.py, shuffles the rows and says what each step trains on. By default that is one
    portion: a whole batch, newly sampled. Other settings cut a batch into several portions, or use it again.
    A record's "step" counts the updates made. Watch its reward: the loss stays near 0 even as the model
    learns, since a group's advantages cancel. Only its gradient matters.
    """
    for step in schedule:
        if schedule.evaluates_at(step):
            yield policy.evaluate(held_out, step)

        record: Record = {"mode": "train", "step": step + 1, "loss": 0.0}
        for portion in schedule.portions(step):
            if portion.is_new:
                rows = schedule.rows(portion.batch_number)
                with mode(policy.model, "eval"):
                    rollouts = policy.roll_out(task, rows, f"{policy.cfg.seed} train {step}")
                rollouts = policy.score(rollouts, task)
                batch = policy.weigh(rollouts)
                policy.batch = policy.add_frozen_log_probs(batch, portion)
            with mode(policy.model, "train"):
                record["loss"] += policy.backward(policy.batch, portion)["loss"]
        record["reward"] = policy.batch.rewards.nanmean().item()
        record["grad_norm"] = float(policy.clip_gradient())
        policy.update(policy.learning_rate(step, schedule.steps))
        yield record

    if schedule.evaluates_at(schedule.steps):
        yield policy.evaluate(held_out, schedule.steps)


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


def advantages(rewards: Tensor, group: Tensor, std_epsilon: float = 1e-4) -> Tensor:
    """Equation (1). Rewards [N] with equal `group` [N] are compared; NaN means unscored.

    Rewards [1, 0, NaN] give [0.707, -0.707, 0]: the std divides by n - 1, and what is unscored gets 0.
    """
    A = torch.zeros_like(rewards)
    for label in group.unique():
        members = (group == label) & ~rewards.isnan()
        R = rewards[members]
        if len(R.unique()) > 1:  # where all tie, none is better, and A stays 0
            A[members] = (R - R.mean()) / (R.std() + std_epsilon)  # (1)
    return A


def token_weights(mask: Tensor) -> Tensor:
    """The w of equation (5), [N], from a whole batch's mask [N, T]. With it, Σ w x is the mean of x.

    w is fixed before the batch is cut into micro-batches, so each of those only adds its part of the sum.
    All completions get the same here. The paper's w is 1 / (N × the completion's own length).
    """
    lengths = mask.sum(1).double()
    return torch.ones_like(lengths) / lengths.sum().clamp(min=1)


class Loss(NamedTuple):
    """The loss, and its terms at each token."""

    total: Tensor  # a scalar; the rest are [N, T], and mean nothing outside the mask
    ratio: Tensor
    policy: Tensor
    kl: Tensor


def grpo_loss(
    logps: Tensor,
    old_logps: Tensor,
    ref_logps: Tensor,
    advantages: Tensor,
    mask: Tensor,
    weights: Tensor,
    cfg: Config,
) -> Loss:
    """Equations (2) to (5). Log-probs and the mask are [N, T]; advantages and weights [N] or [N, T].

    On fresh samples π_old is π, but as a constant. The ratio is then 1, and its gradient is that of log π:
    ∇ exp(log π - constant) = ρ ∇log π. So this is the plain policy gradient, and the clip does nothing.
    To add a term of your own, see `Policy.backward`.
    """
    logps = logps.where(mask, 0)  # mask before any exp, or junk outside the mask would reach the gradient
    old = old_logps.where(mask, 0)
    ref = ref_logps.where(mask, 0) if cfg.beta else logps  # at β = 0 there is no π_ref, and (4) comes to 0
    A = per_token(advantages, mask, name="advantages")
    w = per_token(weights, mask, name="weights")
    low = 1 - cfg.epsilon
    high = 1 + (cfg.epsilon if cfg.epsilon_high is None else cfg.epsilon_high)

    ratio = (logps - old).exp()  # (2)
    policy = -torch.minimum(ratio * A, ratio.clamp(low, high) * A)  # (3)
    u = ref - logps
    kl = ratio * (u.exp() - u - 1)  # (4)
    total = (w * (policy + cfg.beta * kl)).sum()  # (5)
    return Loss(total, ratio, policy, kl)


# ---------------------------------------------------------------------------- the stages of a step


class Policy:
    """A model in training, with all that it carries from one step to the next. Its methods are the stages."""

    batch: Batch  # the newest one, which a later step may use again

    def __init__(self, model: Transformer, cfg: Config) -> None:
        self.model = model
        self.cfg = cfg
        self.optimizer = make_optimizer(model, cfg)
        self.reference = self.make_reference() if cfg.beta else None

    def make_reference(self) -> Transformer:
        """π_ref: a copy of the model as it is now, which no optimizer moves."""
        return copy.deepcopy(self.model)

    def roll_out(self, task: "Task", rows: Sequence[int], seed: str, n: int | None = None) -> list[Rollout]:
        """Sample: a group of `n` rollouts (by default num_generations) for each of these rows.

        The seed is any text. The sampler hashes it, so the same text gives the same samples.
        """
        rollouts = new_groups(rows, n or self.cfg.num_generations)
        how = Sampling(
            max_new_tokens=self.cfg.max_completion_length,
            temperature=self.cfg.temperature,
            stop_ids=task.stop_ids,
            batch_size=self.cfg.sampler_batch_size,
        )
        return self.add_turn(task, rollouts, seed, how)

    def add_turn(
        self, task: "Task", rollouts: list[Rollout], seed: str, how: Sampling, **options: Any
    ) -> list[Rollout]:
        """Let the model write one completion for each rollout. `options`, such as images, go to `sample`."""
        prompts = [task.prompt(rollout) for rollout in rollouts]
        seeds = [f"{seed} {r.group} {r.index} {len(r.turns)}" for r in rollouts]  # no two are the same
        completions = sample(self.model, prompts, seeds, how, **options)
        for rollout, completion in zip(rollouts, completions, strict=True):
            rollout.turns.append(completion)
        return rollouts

    def score(self, rollouts: list[Rollout], task: "Task") -> list[Rollout]:
        """Score: give each rollout its reward."""
        for rollout in rollouts:
            rollout.reward = task.reward_of(rollout)
        return rollouts

    def weigh(self, rollouts: list[Rollout]) -> Batch:
        """Weigh: make a batch of the completions, and give each its advantage and its tokens' weight."""
        batch = to_batch(rollouts)
        rewards = batch.rewards[batch.is_last_step]  # one for each rollout: that of its last turn
        group = torch.tensor([rollout.group for rollout in rollouts])
        A = advantages(rewards, group, self.cfg.std_epsilon)
        batch.advantages = A[batch.trajectory_ids]  # each turn gets that of its rollout
        batch.weights = token_weights(batch.loss_mask)
        return batch

    def add_frozen_log_probs(self, batch: Batch, portion: Portion) -> Batch:
        """Store log π_ref if β > 0, and log π_old for the portions that a later step will train on.

        This step's own portions need no π_old yet: until the update it equals π, and `backward` stores that.
        The sampler's log-probs would not do, since their rounding differs, and ρ would not be exactly 1.
        """
        if self.reference is not None:
            batch.ref_logps, _ = self.frozen_log_probs(self.reference, batch)
        for later in portion.left_for_later_steps(batch):  # by then the model will have moved
            batch.old_logps[later], _ = self.frozen_log_probs(self.model, batch[later])
        return batch

    def backward(self, batch: Batch, portion: Portion) -> Record:
        """Backward: add the gradient of the portion's loss to `.grad`, one micro-batch `b` at a time."""
        indices = portion.indices(batch)
        trained = batch[indices]
        total = 0.0
        all_logps = torch.full_like(trained.old_logps, math.nan)
        all_entropy = torch.full_like(trained.old_logps, math.nan)
        for place, b, logps, entropy in self.forward(self.model, trained):
            loss = self.batch_loss(logps, b).total
            # A term of your own goes here. Write its mean over tokens as Σ w x, and not with .mean(),
            # which would change with the size of a micro-batch. This is a bonus for the mean entropy:
            # loss = loss - 0.01 * (per_token(b.weights, b.loss_mask, name="weights") * entropy).sum()
            loss = portion.scale * loss  # the scale is 1 where a step is one batch
            loss.backward()
            total += loss.item()
            all_logps[place] = logps.detach().where(b.loss_mask, math.nan)
            all_entropy[place] = entropy.detach().where(b.loss_mask, math.nan)
        batch.old_logps[indices] = trained.old_logps_or(all_logps)  # in case the batch is used again
        return {"loss": total, "logps": all_logps, "entropy": all_entropy}

    def batch_loss(self, logps: Tensor, batch: Batch) -> Loss:
        """`grpo_loss` of these log-probs, with everything else taken from the batch or micro-batch."""
        old_logps = batch.old_logps_or(logps.detach())
        return grpo_loss(
            logps, old_logps, batch.ref_logps, batch.advantages, batch.loss_mask, batch.weights, self.cfg
        )

    def clip_gradient(self) -> Tensor:
        """Clip: scale the gradient down to max_grad_norm. Returns its norm before that."""
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.max_grad_norm or math.inf)
        if not norm.isfinite():
            raise ValueError("the gradient is not finite, so it was not applied: lower the learning rate")
        return norm

    def learning_rate(self, step: int, steps: int) -> float:
        """It falls in a straight line, from cfg.learning_rate at step 0 to 0 after the last."""
        return self.cfg.learning_rate * (1 - step / steps)

    def update(self, rate: float) -> None:
        """Update: move the parameters at this learning rate, and clear the gradient."""
        take_step(self.optimizer, rate)

    def evaluate(self, task: "Task", step: int) -> Record:
        """Evaluate: sample and score every row of the task, and learn nothing from them."""
        seed = f"{self.cfg.seed} eval {step}"
        with mode(self.model, "eval"):
            rollouts = self.roll_out(task, task.rows, seed, self.cfg.num_generations_eval)
        rollouts = self.score(rollouts, task)
        mean = to_batch(rollouts).rewards.nanmean().item()
        return {"mode": "eval", "step": step, "eval_reward": mean, "rollouts": rollouts}

    def forward(self, model: Transformer, batch: Batch) -> Iterator[tuple[Place, Batch, Tensor, Tensor]]:
        """Let a model, such as π or π_ref, read a batch. Yields (place, micro-batch, log-probs, entropies).

        `place` is an index. It says where the micro-batch stands in an [N, T] tensor of the whole batch.
        """
        for place, b in micro_batches(batch, self.cfg.per_device_train_batch_size):
            logps, entropy, _ = log_probs(
                model, b.prompt_ids, b.completion_ids, self.cfg.temperature, **b.images()
            )
            yield place, b, logps, entropy

    def frozen_log_probs(self, model: Transformer, batch: Batch) -> tuple[Tensor, Tensor]:
        """Any model's log-probs and entropies [N, T], with no gradient. They are NaN outside the mask."""
        all_logps = torch.full_like(batch.old_logps, math.nan)
        all_entropy = torch.full_like(batch.old_logps, math.nan)
        with mode(model, "eval"):
            for place, _, logps, entropy in self.forward(model, batch):
                all_logps[place] = logps
                all_entropy[place] = entropy
        return all_logps.where(batch.loss_mask, math.nan), all_entropy.where(batch.loss_mask, math.nan)


def log_probs(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Sequence[int]],
    temperature: float = 1.0,
    **images: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """log π and the entropy at each completion token, and the mask of those tokens.

    All are [N, T] on the CPU. The first two are 0 outside the mask, and have gradients. They are float64:
    the loss is small, so it costs nothing to compute it exactly, and not every GPU can.
    """
    has_prompts = len(prompts) > 0 and all(map(len, prompts))
    if not (has_prompts and len(prompts) == len(completions) and temperature > 0):
        raise ValueError("give one prompt for each completion, none of them empty, and a temperature above 0")
    # A completion's last token predicts nothing, so the model need not read it.
    sequences = [[*prompt, *ids[:-1]] for prompt, ids in zip(prompts, completions, strict=True)]
    # The model reads one pack: all sequences end to end, with a group's prompt only once.
    # A sequence's path lists where its tokens stand in the pack.
    inputs, paths = prefix_tree(sequences, **images)
    input_ids = inputs.pop("input_ids").to(model.device)
    position_ids = inputs.pop("position_ids").to(model.device)
    [hidden] = model(input_ids, position_ids, **inputs)  # [tokens in the one pack, hidden size]

    # Each completion token is predicted at the token before it.
    before: list[int] = []
    targets: list[int] = []
    for prompt, ids, path in zip(prompts, completions, paths, strict=True):
        start = len(prompt) - 1
        before += path[start : start + len(ids)]
        targets += ids
    hidden = hidden.index_select(0, input_ids.new_tensor(before))
    logps, entropy = model.logps(hidden, input_ids.new_tensor(targets), temperature)

    lengths = torch.tensor([len(ids) for ids in completions])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    zeros = torch.zeros(mask.shape, dtype=torch.float64)
    logps = zeros.masked_scatter(mask, logps.cpu().double())
    entropy = zeros.masked_scatter(mask, entropy.cpu().double())
    return logps, entropy, mask


def make_optimizer(model: nn.Module, cfg: Config) -> torch.optim.Optimizer:
    """AdamW over the trained parameters, with weight decay on the matrices only."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() >= 2], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.dim() < 2], "weight_decay": 0.0},
    ]
    betas = (cfg.adam_beta1, cfg.adam_beta2)
    return torch.optim.AdamW(groups, cfg.learning_rate, betas, cfg.adam_epsilon, fused=True)


def take_step(optimizer: torch.optim.Optimizer, rate: float) -> None:
    """One step of the optimizer at this learning rate. It leaves the gradient at 0."""
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)  # reusing the memory is faster


# ---------------------------------------------------------------------------- a task


@dataclass
class Task:
    """Prompts, and how to judge what the model writes after them."""

    prompts: Sequence[str]  # as the model reads them, so with a chat's markers already in the text
    tokenizer: Tokenizer
    reward: Callable[[str, str], float | None]  # from a prompt and its completion; None means unscored
    stop_ids: Collection[int]  # the tokens that end a completion

    @property
    def rows(self) -> Sequence[int]:
        return range(len(self.prompts))

    def prompt(self, rollout: Rollout) -> list[int]:
        text = self.prompts[rollout.row]
        encoding = self.tokenizer.encode(text)
        if "<unk>" in encoding.tokens:  # the model could not tell such characters apart
            raise ValueError(f"the tokenizer has no token for a part of the prompt {text!r}")
        return encoding.ids

    def reward_of(self, rollout: Rollout) -> float | None:
        completion = self.tokenizer.decode(rollout.turns[-1].ids)  # this leaves out special tokens
        return self.reward(self.prompts[rollout.row], completion)


# ---------------------------------------------------------------------------- the warm-up
# A random model is never right, so no completion would be better than another, and GRPO could not begin.
# A few supervised steps stand in for the pretraining that a real model has had.

RISING_STEPS = 20  # at most this many pass before the warm-up has its full learning rate


def warm_up(model: Transformer, batches: Collection[Sequence[Example]], rate: float = 2e-3) -> list[float]:
    """Take one supervised step on each list of examples. Returns the losses."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)  # with PyTorch's defaults, not the run's
    losses = []
    for step, examples in enumerate(batches):
        with mode(model, "train"):
            logps = example_log_probs(model, examples)
            loss = -logps.sum() / len(logps)
            loss.backward()
        take_step(optimizer, rate * warm_up_share(step, len(batches)))
        losses.append(loss.item())
    return losses


def example_log_probs(model: Transformer, examples: Sequence[Example]) -> Tensor:
    """log π of each token that the examples teach, as one vector."""
    pack = collate(examples, padding_free=True)
    pack = {name: x.to(model.device) if isinstance(x, Tensor) else x for name, x in pack.items()}
    targets = next_token_targets(pack)
    is_taught = targets >= 0  # the others are marked with -100
    del pack["labels"]
    logps, _ = model.logps(model(**pack)[is_taught], targets[is_taught])
    return logps


def warm_up_share(step: int, steps: int) -> float:
    """A step's share of the full learning rate. It rises at first, and falls over the last quarter."""
    rising = (step + 1) / min(RISING_STEPS, steps / 5)
    falling = 4 * (1 - step / steps)
    return min(rising, 1, falling)


# ---------------------------------------------------------------------------- the example: sorting digits

HELD_OUT = 500  # of the 10,000 prompts
WARM_UP_STEPS = 250
WARM_UP_EXAMPLES = 64  # in a step
SHARE_RIGHT = 0.3  # of its examples sort the digits. So GRPO has something left to teach.


def sort_answer(prompt: str) -> str:
    """For "3141=" it is "1134"."""
    return "".join(sorted(prompt.removesuffix("=")))


def sort_reward(prompt: str, completion: str) -> float:
    return float(completion == sort_answer(prompt))


def sort_tasks() -> tuple[Task, Task]:
    """The task to train on, and the held-out one. They share no prompt."""
    prompts = [f"{number:04}=" for number in range(10_000)]
    random.Random(0).shuffle(prompts)
    tokenizer = word_tokenizer(["=", *"0123456789"], special=["<eos>"])
    stop_ids = tokenizer.encode("<eos>").ids
    task = Task(prompts[HELD_OUT:], tokenizer, sort_reward, stop_ids)
    held_out = Task(prompts[:HELD_OUT], tokenizer, sort_reward, stop_ids)
    return task, held_out


def sort_examples(task: Task, steps: int, seed: int) -> list[list[Example]]:
    """The examples for each step of the warm-up. Most of them are wrong: they only repeat the digits."""
    rng = random.Random(seed)

    def example(prompt: str) -> Example:
        reply = sort_answer(prompt) if rng.random() < SHARE_RIGHT else prompt.removesuffix("=")
        prompt_ids = task.tokenizer.encode(prompt).ids
        reply_ids = task.tokenizer.encode(reply + "<eos>").ids
        mask = [0] * len(prompt_ids) + [1] * len(reply_ids)  # only the reply is taught
        return {"input_ids": prompt_ids + reply_ids, "completion_mask": mask}

    batches = []
    for _ in range(steps):
        prompts = [rng.choice(task.prompts) for _ in range(WARM_UP_EXAMPLES)]
        batches.append([example(prompt) for prompt in prompts])
    return batches


def word_tokenizer(words: list[str], special: list[str]) -> Tokenizer:
    """A tokenizer with one token for each of these words."""
    vocabulary = {word: n for n, word in enumerate([*special, "<unk>", *words])}
    any_word = Regex("|".join(map(re.escape, words)))
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(any_word, "isolated")  # cuts the text around each word
    tokenizer.decoder = decoders.Fuse()  # joins tokens without spaces
    tokenizer.add_special_tokens(special)
    return tokenizer


def tiny_model(vocab_size: int, seed: int) -> Transformer:
    """A decoder with about 84,000 random weights."""
    sizes = ModelConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=16,
    )
    model = Transformer(sizes)
    randomize(model, std=0.05, seed=seed)
    return model


def show_answers(task: Task, rollouts: list[Rollout], count: int = 4) -> None:
    """Print the first attempt at each of the first prompts."""
    firsts = [rollout for rollout in rollouts if rollout.index == 0]
    for rollout in firsts[:count]:
        completion = task.tokenizer.decode(rollout.turns[-1].ids)
        print(f"    {task.prompts[rollout.row]}{completion}  reward {rollout.reward}")


def main(cfg: Config = SORT) -> Transformer:
    """What `python grpo.py` does without flags. Returns the trained model."""
    task, held_out = sort_tasks()
    model = tiny_model(task.tokenizer.get_vocab_size(), cfg.seed)
    print(f"Warming up: {WARM_UP_STEPS} supervised steps, on examples of which {SHARE_RIGHT:.0%} sort.")
    warm_up(model, sort_examples(task, WARM_UP_STEPS, cfg.seed))

    print(f"GRPO: {cfg.max_steps} updates, from rewards alone.")
    for record in train(Policy(model, cfg), task, held_out, Schedule(cfg, len(task.rows))):
        if record["mode"] == "eval":
            print(f"step {record['step']:3}  held-out accuracy {record['eval_reward']:.3f}", flush=True)
            if record["step"] in (0, cfg.max_steps):
                show_answers(held_out, record["rollouts"])
    print("Nothing was saved. With the plaingrpo package, `--task sort` also writes a run folder.")
    return model


if __name__ == "__main__":
    main()
