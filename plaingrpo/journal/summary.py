"""What a run prints: its plan, a line for a record, and the summary at the end."""

from itertools import islice
from pathlib import Path

from plaingrpo import Json, variants
from plaingrpo.checkpoints.resume_command import python_command
from plaingrpo.config import Config
from plaingrpo.config.options import as_flags
from plaingrpo.config.presets import PRESETS
from plaingrpo.console import count, excerpt
from plaingrpo.plan import Plan
from plaingrpo.run_folder import log_files
from plaingrpo.tasks.built_in import task_of

_SHOWN = {  # a record's metrics that are printed, and their words
    "reward": "reward",
    "greedy_reward": "greedy",
    "completions/mean_length": "length",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "grad norm",
}
_EXAMPLES = 4  # evaluation prompts in the summary
_PROMPT_WIDTH = 76
_REPLY_WIDTH = 52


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


def closing(
    folder: Path, steps: int, seconds: float, warm_up: list[str], labels: list[str], tools: list[str] | None
) -> str:
    lines = ["", *_before_and_after(folder, steps), *warm_up]
    if steps:
        lines.append(f"GRPO: {count(steps, 'update')}, from rewards alone; {seconds:.0f} s since this start.")
    lines += _evaluation_rewards(folder, labels)
    words = ["-m", "plaingrpo.generate", str(folder), *(f"--tools={tool}" for tool in tools or ())]
    lines.append(f"Talk to the model with this:\n  {python_command(words)}")
    lines.append(f"The model is in {folder / 'final'}, and the report in {folder / 'report.html'}.")
    return "\n".join(lines)


def _before_and_after(folder: Path, steps: int) -> list[str]:
    rollouts = log_files.Rollouts(folder, "eval")
    if not steps or not {0, steps} <= rollouts.offsets.keys() or log_files.scored_since(folder):
        return []
    lines = ["The first evaluation prompts, sampled before and after GRPO:"]
    pairs = zip(rollouts.groups(0), rollouts.groups(steps), strict=False)
    for before, after in islice(pairs, _EXAMPLES):
        lines.append(f"  {excerpt(before['prompt'], _PROMPT_WIDTH)}")
        lines.append(f"    before  {_first_rollout(before)}")
        lines.append(f"    after   {_first_rollout(after)}")
    return [*lines, ""]


def _first_rollout(group: Json) -> str:
    text = group["completions"][0]
    if "later_turns" in group:
        for turn in group["later_turns"][0]:
            text += f" [{turn['message']}] {turn['completion']}"
    reward = "unscored" if group["rewards"][0] is None else f"{group['rewards'][0]:g}"
    return f"{excerpt(text, _REPLY_WIDTH)}  (reward {reward})"


def _evaluation_rewards(folder: Path, labels: list[str]) -> list[str]:
    """`labels` are those of the held-out tasks. A lone one has none."""
    kinds = {"eval_reward": "sampled", "eval_greedy_reward": "greedy"}
    kinds |= {f"eval_{label}_reward": f"sampled, on {label}" for label in labels if label}
    records = log_files.comparable(folder)
    lines = []
    for name, kind in kinds.items():
        values = log_files.first_and_last(records, name)
        if values:
            lines.append(f"{log_files.evaluation_words(folder)}, {kind}: {' -> '.join(values)}")
    return lines
