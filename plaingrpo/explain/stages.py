"""--explain: one real update on one small group, printed stage by stage.

The numbers come from the functions that training calls, and the equations from the top of their file.
"""

import math
import os
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plaingrpo import Tensors, UserError, variants
from plaingrpo.collate import Batch, per_token, prefix_tree
from plaingrpo.config import Config
from plaingrpo.console import count, excerpt, say
from plaingrpo.explain.layout import paragraph, spans, stage, table, text_of, token_table
from plaingrpo.journal import summary
from plaingrpo.model import sequences
from plaingrpo.models.opening import open_model
from plaingrpo.plan import Plan
from plaingrpo.policy import Policy
from plaingrpo.program import refusals
from plaingrpo.supervised import prepare
from plaingrpo.tasks.opening import open_tasks
from plaingrpo.tasks.task import Task

_TRIES = 8  # prompts to try for a group that does not tie
_PROMPT_LENGTH = 450  # characters that are shown of it


class _Step(Policy):
    """The policy, after its one step."""

    __slots__ = ("task",)
    task: Task

    def show_tokens(self, columns: Tensors) -> None:
        """Of the best and the worst completion."""
        ranked = _mean_advantages(self.batch).where(self.batch.loss_mask.any(1), 0)
        completions = sorted({int(ranked.argmax()), int(ranked.argmin())})
        token_table(self.task.chat, self.batch, completions, columns)

    def show_equation(self, number: int) -> None:
        """Quote it from the docstring of grpo.py, or of the copy."""
        if number in variants.replaced_equations(self.cfg):
            paragraph(f"Here plaingrpo/variants.py stands in for {summary.equation(number)}.")
            return
        docstring = self.cfg.program.module.__doc__ or ""
        found = re.search(rf"^ *\({number}\) \w+ +(.*)", docstring, re.MULTILINE)
        if found:
            paragraph(f"({number})  {re.sub('  +', '  ', found[1])}")


class _OneStep(Plan):
    """One step, on the first row of the data that is not skipped, and no evaluation."""

    skipped = 0

    def rows(self, batch_number: int) -> list[int]:
        return super().rows(self.skipped)

    def evaluates_at(self, step: int) -> bool:
        return False


@refusals()
def explain(cfg: Config) -> None:
    """Print one step of the program's own `train`, and write nothing."""
    if os.getenv("WORLD_SIZE", "1") != "1":
        raise UserError("--explain runs in one process: start it without torchrun")
    if not (cfg.task or cfg.train_file or cfg.replay):
        raise UserError("--explain shows a GRPO step, so it needs --train_file or --task")
    recipes = summary.recipes(cfg)
    cfg = _for_one_group(cfg)
    model, chat = open_model(cfg.for_ranks(1))
    task, _ = open_tasks(cfg, chat)
    plan = _OneStep(cfg, len(task), 1, len(task.data.groups))
    say("\n".join([*recipes, *summary.setting(cfg, plan, 1)]))
    prepare(model, task.demonstrations(), cfg)

    _skip_tied_groups(Policy.of(model, cfg), task, plan)
    step = _Step.of(model, cfg)
    step.task = task
    step.plan = plan
    *_, record = cfg.program.module.train(step, task, None, plan)
    _show_samples(step)
    _show_advantages(step)
    _show_pack(step)
    _show_loss(step, record["loss"])
    _show_update(step, record["grad_norm"])


def _for_one_group(cfg: Config) -> Config:
    """The same options, but for a run of one update on one group."""
    size = math.gcd(cfg.per_device_train_batch_size, cfg.num_generations)
    return replace(
        cfg,
        generation_batch_size=cfg.num_generations,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=cfg.num_generations // size,
        steps_per_generation=None,
        num_iterations=1,
        dynamic_sampling=False,
        warmup_steps=0,
        max_steps=1,
    )


def _skip_tied_groups(policy: Policy, task: Task, plan: _OneStep) -> None:
    """Move the plan on to the first group with an advantage, or else to the last that was tried."""
    tries = min(_TRIES, len(task))
    for skipped in range(tries):
        plan.skipped = skipped
        rollouts = policy.roll_out(task, plan.rows(0), f"{policy.cfg.seed} train 0")
        batch = policy.weigh(policy.score(rollouts, task))
        if _mean_advantages(batch).any() or _token_advantages(batch).any():
            if skipped:
                say(f"\nSkipped {count(skipped, 'group')} whose rewards all tied: those teach nothing.")
            return
    say(f"\nTried {count(tries, 'group')}, and all tied. This is the last: watch it teach nothing.")


def _token_advantages(batch: Batch) -> Tensor:
    return per_token(batch.advantages, batch.loss_mask, "advantages")


def _mean_advantages(batch: Batch) -> Tensor:
    """[N]. Where each token has its own, the mean over the trained ones."""
    if batch.advantages.dim() == 1:
        return batch.advantages
    return _token_advantages(batch).sum(1) / batch.loss_mask.sum(1).clamp(min=1)


# ---------------------------------------------------------------------------- from the prompt to the pack


def _show_samples(step: _Step) -> None:
    cfg = step.cfg
    batch = step.batch
    chat = step.task.chat
    prompt = batch.prompt_ids[0]
    stage("1. Prompt", "grpo.py: Task.prompt", f"{count(len(prompt), 'token')}:")
    paragraph(excerpt(text_of(chat, prompt), _PROMPT_LENGTH))

    if cfg.replay:
        text = "Read from the replay."
    else:
        text = f"The model answers {cfg.num_generations} times at temperature {cfg.temperature:g}."
    if not batch.is_last_step.all():
        text += " Each turn of an episode is a completion of its own."
    stage("2. Samples", "grpo.py: Policy.roll_out", text)
    trained = batch.loss_mask.sum(1).tolist()
    lines = [[n, text_of(chat, ids), len(ids), trained[n]] for n, ids in enumerate(batch.completion_ids)]
    table(["i", "completion", "tokens", "trained"], lines, text_width=54, number_width=9)

    source = "the replay" if cfg.replay else ", ".join(step.task.functions.scorer.functions)
    stage("3. Rewards", "grpo.py: Policy.score", f"From {source}. A dash is unscored, or not the last turn.")
    paragraph("  ".join("-" if math.isnan(R) else f"{R:.4g}" for R in batch.rewards.tolist()))


def _show_advantages(step: _Step) -> None:
    batch = step.batch
    R = batch.rewards[~batch.rewards.isnan()]
    text = "How much better each did than the others."
    if len(R) > 1:
        text += f" Here the rewards' mean is {R.mean():.4g}, and their standard deviation {R.std():.4g}."
    stage("4. Advantages", "grpo.py: advantages", text)
    if batch.advantages.dim() == 1:
        step.show_equation(1)
    else:
        paragraph("This program gives each token its own, as stage 8 shows. These are their means.")
    paragraph("  ".join(f"{A:+.4f}" for A in _mean_advantages(batch).tolist()))


def _show_pack(step: _Step) -> None:
    batch = step.batch
    pairs = zip(batch.prompt_ids, batch.completion_ids, strict=True)
    inputs, _ = prefix_tree([prompt + ids[:-1] for prompt, ids in pairs], **batch.images())
    ids = inputs["input_ids"][0].tolist()
    positions = inputs["position_ids"][0].tolist()
    runs = list(sequences(positions, range(len(ids))))

    apart = sum(map(len, batch.prompt_ids + batch.completion_ids))
    text = (
        f"One pack of {len(ids)} tokens instead of {apart}: the sequences are sorted, and each is written "
        "from where it leaves the one before. Last tokens predict nothing and are left out. position_ids:"
    )
    stage("5. The prefix tree", "collate.py: prefix_tree", text)
    paragraph(" | ".join(spans([positions[index] for index in run]) for _, run in runs))

    text = "Read from those positions. A token sees what is before it in its own run, and the run's context."
    stage("6. Who attends to whom", "model.py: sequences", text)
    lines = []
    for n, (context, run) in enumerate(runs):
        lines.append([n, text_of(step.task.chat, [ids[index] for index in run]), spans(run), spans(context)])
    table(["run", "text", "indices", "context"], lines, text_width=36, number_width=18)


# ---------------------------------------------------------------------------- the loss and the update


def _show_loss(step: _Step, total: float) -> None:
    cfg = step.cfg
    batch = step.batch
    logps = batch.old_logps  # from before the update

    # The loss once more, now as a function of the log-probs alone, for its gradient at each token.
    leaf = logps.clone().requires_grad_()
    loss = step.batch_loss(leaf, batch)
    [gradient] = torch.autograd.grad(loss.total, leaf)

    stage("7. Log-probs", "grpo.py: log_probs", "Of the best and worst completion, beside the sampler's.")
    columns = {"log-prob": logps, "probability": logps.exp(), "sampler": batch.sampler_logps}
    if cfg.beta:
        columns["reference"] = batch.ref_logps
    step.show_tokens(columns)

    text = (
        "The weights have not moved yet. So the ratio to π_old is 1, which is never clipped, and any KL is 0."
    )
    stage("8. Ratio, clipping and KL", "grpo.py: grpo_loss", text)
    for number in (2, 3, 4) if cfg.beta else (2, 3):
        step.show_equation(number)
    step.show_tokens({"advantage": _token_advantages(batch)} | _terms(loss, cfg))

    text = f"Of {int(batch.loss_mask.sum())} trained tokens, each is made likelier if that lowers the loss."
    stage("9. Each token's weight", "grpo.py: token_weights", text)
    step.show_tokens(
        {"weight": per_token(batch.weights, batch.loss_mask, "weights"), "dloss/dlogp": gradient}
    )

    text = (
        f"The weighted sum of all terms is {total:z.6g}. The value says little, since positive and "
        "negative advantages cancel. Its gradient is what counts."
    )
    stage("10. Loss", "grpo.py: Policy.backward", text)
    step.show_equation(5)


def _terms(loss: Any, cfg: Config) -> Tensors:
    """Equations (2) to (4), as columns."""
    columns = {
        "ratio": loss.ratio,
        "clipped": loss.clipped_low | loss.clipped_high,
        "policy term": loss.policy,
    }
    if cfg.beta:
        columns["KL"] = loss.kl
    return columns


def _show_update(step: _Step, norm: float) -> None:
    cfg = step.cfg
    batch = step.batch
    text = f"It is {norm:.6g}"
    if 0 < cfg.max_grad_norm < norm:
        text += f", which is scaled down to {cfg.max_grad_norm:g}"
    rate = step.optimizer.param_groups[0]["lr"]
    text += f". {type(step.optimizer).__name__} then steps at the full rate, {rate:g}."
    stage("11. Gradient norm", "grpo.py: Policy.clip_gradient", text)

    after, _ = step.frozen_log_probs(step.model, batch)
    text = "A positive advantage pushes one up, and a negative one down. They share weights, so some resist."
    stage("12. How each completion's probability moved", "grpo.py: Policy.update", text)
    old = batch.old_logps.nansum(1)
    new = after.nansum(1)
    numbers = torch.stack([_mean_advantages(batch), old, new, (new - old).exp()], 1).tolist()
    lines = []
    for n, ids in enumerate(batch.completion_ids):
        if batch.loss_mask[n].any():
            lines.append([n, text_of(step.task.chat, ids), *numbers[n]])
    table(["i", "completion", "advantage", "logp before", "logp after", "p times"], lines, text_width=18)

    text = "With --num_iterations 2 the next update would see these ratios, which the clip limits."
    stage("13. If the group were used again", "grpo.py: grpo_loss", text)
    step.show_tokens(_terms(step.batch_loss(after, batch), cfg))
