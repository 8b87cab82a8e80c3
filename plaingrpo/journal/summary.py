"""What a run prints: its plan, a line for a record, and the summary at the end."""

import shutil
from pathlib import Path

import torch

from plaingrpo import Json, variants
from plaingrpo.checkpoints.resume_command import python_command
from plaingrpo.config import Config
from plaingrpo.config.options import as_flags
from plaingrpo.config.presets import PRESETS
from plaingrpo.console import count, excerpt
from plaingrpo.model import Transformer
from plaingrpo.plan import Plan
from plaingrpo.run_folder import log_files
from plaingrpo.run_folder.outcome import Outcome
from plaingrpo.tasks.built_in import task_of

_SHOWN = {  # a record's metrics that are printed, and their words
    "reward": "reward",
    "reward_stderr": "±",
    "greedy_reward": "greedy",
    "completions/mean_length": "length",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "grad norm",
}


_TEXT_WIDTH = 100  # of a question or an answer
_MOST = 0.5  # of the answers


# ---------------------------------------------------------------------------- at the start


def recipes(cfg: Config) -> list[str]:
    """What --task and --like stand for, but for what the user has overridden."""
    lines = []
    for flag, table in {"task": cfg.recipes, "like": PRESETS}.items():
        chosen = getattr(cfg, flag)
        if chosen:
            kept = {name: value for name, value in table[chosen].items() if value == getattr(cfg, name)}
            lines.append(f"--{flag} {chosen} stands for: {as_flags(kept)}")
    return lines


def setting(cfg: Config, plan: Plan, ranks: int) -> list[str]:
    """The batches, and any equation that is not grpo.py's."""
    lines = [_plan(cfg, plan, ranks)]
    replaced = [equation(number) for number in variants.replaced_equations(cfg)]
    if replaced:
        lines.append(f"Equations: plaingrpo/variants.py stands in for {', '.join(replaced)}.")
    return lines


def hardware(cfg: Config, model: Transformer, dtype: str) -> str:
    line = f"Device: {model.device}, in {dtype}."
    has_gpu = shutil.which("nvidia-smi") or torch.cuda.device_count()
    if has_gpu and not cfg.device and not torch.cuda.is_available():
        line += (
            f" An NVIDIA GPU seems to be present, but torch {torch.__version__} cannot use it: install a "
            "build of torch that suits your driver."
        )
    return line


def equation(number: int) -> str:
    """What a variant of this equation replaces."""
    return "the weights of (5)" if number == 5 else f"({number})"


def _plan(cfg: Config, plan: Plan, ranks: int) -> str:
    if not plan.steps:
        return f"Plan: no updates, only {'the warm-up' if cfg.sft_file else 'evaluation'}."
    prompts = count(plan.rows_in_batch, "prompt")
    batch = f"{prompts} × {cfg.num_generations} = {plan.batch_size} completions at a time"
    if cfg.num_iterations > 1:
        batch += f", used {cfg.num_iterations} times"
    update = f"{count(cfg.gradient_accumulation_steps, 'micro-batch')} of {cfg.per_device_train_batch_size}"
    if ranks > 1:
        update += f" on each of {ranks} ranks"
    epochs = f"{plan.steps / plan.steps_in_epoch:.3g} epochs of {count(plan.row_count, 'prompt')}"
    return f"Plan: {batch}; {update} in an update; {count(plan.steps, 'update')} ({epochs})."


# ---------------------------------------------------------------------------- on the way


def line(record: Json) -> str:
    prefix = "eval_" if record["mode"] == "eval" else ""
    shown = {word: record.get(prefix + name) for name, word in _SHOWN.items()}
    values = [f"{word} {value:.3f}" for word, value in shown.items() if isinstance(value, int | float)]
    return f"step {record['step']:>4} {record['mode']:<5}  " + "  ".join(values)


def outlook(record: Json, group_size: int) -> str:
    """What a run's first record of each kind says of its chances."""
    prefix = "eval_" if record["mode"] == "eval" else ""
    cut_off = record.get(prefix + "completions/clipped_ratio", 0)
    text = f"{cut_off:.0%} of the {'evaluated' if prefix else 'trained'} answers so far are cut off"
    if record.get(prefix + "frac_unscored"):
        text += f", {record[prefix + 'frac_unscored']:.0%} get None for a reward"
    if group_size > 1:
        text += f", and {record.get(prefix + 'frac_reward_zero_std', 0):.0%} of the groups tie"
    if cut_off < _MOST:
        return f"{text}."
    return f"{text}.\nNote: most answers are cut off. If they need room, raise --max_completion_length."


# ---------------------------------------------------------------------------- at the end


def warm_up(cfg: Config, losses: list[float], seconds: float) -> list[str]:
    if not losses:
        return []
    if cfg.sft_file:
        detail = f"with the loss going from {losses[0]:.3g} to {losses[-1]:.3g}"
    else:
        _, share_right = task_of(cfg).warm_up()
        detail = f"{share_right:.0%} of them right" if share_right else "random guesses"
    steps = count(len(losses), "supervised step")
    return [f"Warm-up: {steps} in {seconds:.0f} s on demonstrations, {detail}. It gave step 0."]


def closing(folder: Path, steps: int, seconds: float, warm_up: list[str], tools: list[str] | None) -> str:
    outcome = Outcome(folder)
    lines = ["\nThe first evaluation questions, sampled before and after GRPO:"] if outcome.examples else []
    for example in outcome.examples:
        for label, text in zip(("  ", "    before  ", "    after   "), example, strict=True):
            lines.append(label + excerpt(text, _TEXT_WIDTH))
    lines += ["", *warm_up]
    if steps:
        lines.append(f"GRPO: {count(steps, 'update')}, from rewards alone; {seconds:.0f} s since this start.")
    if {record.get("grad_norm") for record in log_files.metrics(folder, "updates.jsonl")} == {0}:
        lines.append(
            "Note: no update had a gradient, as when every group ties, so nothing was learned. Check the "
            "rewards in rollouts.jsonl, or try easier data, more --num_generations, or --sft_file."
        )
    lines += outcome.lines
    words = ["-m", "plaingrpo.generate", str(folder), *(f"--tools={tool}" for tool in tools or ())]
    lines.append(f"Talk to the model with this:\n  {python_command(words)}")
    lines.append(f"The model is in {folder / 'final'}, and the report in {folder / 'report.html'}.")
    return "\n".join(lines)
