"""What a run prints: a line for a record, and the summary at the end."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plaingrpo import _logs
from plaingrpo._console import count, excerpt
from plaingrpo._tasks import WARM_UP

if TYPE_CHECKING:
    from plaingrpo.grpo import Config

_SHOWN = {
    "reward": "reward",
    "greedy_reward": "greedy",
    "completions/mean_length": "length",
    "entropy": "entropy",
    "kl": "KL",
    "grad_norm": "grad norm",
}


def line(record: dict[str, Any]) -> str:
    prefix = "eval_" if record["mode"] == "eval" else ""
    values = [
        f"{word} {record[prefix + name]:.3f}"
        for name, word in _SHOWN.items()
        if record.get(prefix + name) is not None
    ]
    return f"step {record['step']:>4} {record['mode']:<5}  " + "  ".join(values)


def _reply(group: dict[str, Any]) -> str:
    turns = [group["completions"][0]]
    turns += [f"[{turn['message']}] {turn['completion']}" for turn in group.get("later_turns", [[]])[0]]
    reward = "unscored" if group["rewards"][0] is None else f"{group['rewards'][0]:g}"
    return f"{excerpt(' '.join(turns), 52)}  (reward {reward})"


def closing(folder: Path, cfg: "Config", steps: int, seconds: float, warm_up_seconds: float | None) -> str:
    lines, rollouts = [""], _logs.Rollouts(folder, "eval")
    if len(rollouts.offsets) > 1:
        lines.append("The first evaluation prompts, sampled before and after GRPO:")
        for before, after in islice(zip(rollouts.groups(0), rollouts.groups(steps), strict=True), 4):
            lines += [
                f"  {excerpt(before['prompt'], 76)}",
                f"    before  {_reply(before)}",
                f"    after   {_reply(after)}",
            ]
        lines.append("")
    if cfg.task in WARM_UP and not cfg.model:
        warm_steps, right = WARM_UP[cfg.task]
        took = "" if warm_up_seconds is None else f" in {warm_up_seconds:.0f} s"
        shown = f"{right:.0%} of them right" if right else "random guesses"
        lines.append(
            f"Warm-up: {warm_steps} supervised steps{took} on demonstrations, {shown}. It gave step 0."
        )
    if steps:
        lines.append(f"GRPO: {count(steps, 'update')}, from rewards alone; {seconds:.0f} s since this start.")
    evaluations = [record for record in _logs.metrics(folder) if record["mode"] == "eval"]
    for name, label in (("eval_reward", "sampled"), ("eval_greedy_reward", "greedy")):
        values = [
            record[name] for record in evaluations[:1] + evaluations[1:][-1:] if record.get(name) is not None
        ]
        if values:
            lines.append(f"Evaluation reward, {label}: " + " -> ".join(f"{value:.3f}" for value in values))
    return "\n".join(
        [*lines, f"The model is in {folder / 'final'}, and the report in {folder / 'report.html'}."]
    )
