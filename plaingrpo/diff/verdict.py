"""What a comparison comes to: where the runs part, where to look for the cause, and what was left out."""

import json
import math
from typing import Any

from plaingrpo import Json, UserError
from plaingrpo.config.settings import differing_settings
from plaingrpo.console import count, excerpt
from plaingrpo.diff.comparison import Comparison, Difference
from plaingrpo.diff.gap import STAGES
from plaingrpo.diff.run import Run
from plaingrpo.diff.tolerance import AT_FIRST, Tolerance, coarsest_precision

_NEEDS = {
    "prompts": "prompt_ids in rollouts.jsonl",
    "samples": "completions/mean_length in metrics.jsonl or completion_ids in rollouts.jsonl",
    "rewards": "reward in metrics.jsonl or rewards in rollouts.jsonl",
    "advantages": "advantages in rollouts.jsonl",
    "loss": "loss in metrics.jsonl",
    "gradient norm": "grad_norm in metrics.jsonl",
    "learning rate": "learning_rate in metrics.jsonl",
    "weights": "safetensors in final/ or checkpoint-N/",
}
_OPTIMIZER = "the optimizer: its betas, epsilon, bias correction and weight decay, or the gradient's clipping"
_CARRIED_OVER = "the objective, and at a gradient that is not cleared, π_old, or the reference"


def compare(first: Run, second: Run, tolerance: float | None) -> Comparison:
    """Runs agree only if something that training computed was compared, up to their last update."""
    comparison = Comparison(first, second, Tolerance(coarsest_precision(first, second), tolerance))
    trained = [comparison.compared[stage] for stage in ("loss", "gradient norm", "weights")]
    if not comparison.difference and not any(comparison.updates in steps for steps in trained):
        cause = (
            f"{first} and {second} have too little in common: at the last step, both need a loss, "
            "a grad_norm or weights. Not compared:"
        )
        raise UserError("\n  ".join([cause, *_not_compared(comparison)]))
    return comparison


def _not_compared(comparison: Comparison) -> list[str]:
    """If the runs differ, only an earlier stage could be where that began."""
    difference = comparison.difference
    stages = STAGES[: STAGES.index(difference.gap.stage)] if difference else STAGES
    return [f"{stage}: both runs need {_NEEDS[stage]}" for stage in stages if not comparison.compared[stage]]


def _notes(comparison: Comparison) -> list[str]:
    notes = []
    if comparison.other_loss:
        notes.append(
            f"The logged loss differs from update {comparison.other_loss.step} on, but its gradient norm and "
            "weights agree. So it is only written in another way, as −A log π is for −A times the ratio."
        )
    difference = comparison.difference
    if not difference:
        return notes
    if difference.earliest < difference.step:
        notes.append(
            "The step is uncertain, since the logs are sparse: the runs may have parted in any update "
            f"from {difference.earliest} to {difference.step}, and at another stage. Log every update."
        )
    if _agree_in_float32(comparison):
        notes.append(
            "At float32's tolerance the runs agree to the end. Something may be computed in float32, as "
            "TRL's rewards and transformers' norms are. Or a tiny constant differs: torch's clip adds 1e-6 "
            "to the gradient's norm, and optax's does not. "
            f"To accept that, give --tolerance {AT_FIRST['float32']}."
        )
    return notes + _causes(comparison, difference)


def _agree_in_float32(comparison: Comparison) -> bool:
    """Whether another trainer has only failed the test of float64."""
    if comparison.tolerance.precision != "float64" or all(run.is_ours for run in comparison.runs):
        return False
    return not Comparison(*comparison.runs, Tolerance("float32", AT_FIRST["float32"])).difference


def _causes(comparison: Comparison, difference: Difference) -> list[str]:
    step, _, gap, _ = difference
    if gap.stage == "weights":
        return [f"Where an update agrees up to its weights, that points at {_OPTIMIZER}."]
    if gap.drifts and step > 1:
        return [f"That points at {_OPTIMIZER}.", f"If the weights agree until then, look at {_CARRIED_OVER}."]
    sampled = [run for run in comparison.runs if step in run.sampling_updates]
    if gap.stage not in ("prompts", "samples") or not sampled or step > comparison.updates:
        return []
    return [
        "Runs that sample other tokens part for good, and rounding alone can flip a token. To compare the "
        f"rest, train one on the other's samples, with --replay {sampled[0]}/rollouts.jsonl."
    ]


def as_json(comparison: Comparison) -> Json:
    difference = comparison.difference
    result: Json = dict.fromkeys(("ok", "step", "stage", "earliest", "element", "values", "gap"))
    result |= {"ok": difference is None, "tolerance": comparison.tolerance.now}
    if difference:
        step, earliest, gap, limit = difference
        result |= {"step": step, "stage": gap.stage, "earliest": earliest, "element": gap.element}
        result |= {"values": list(gap.values), "gap": gap.size, "tolerance": limit}
    return result | {
        "updates": comparison.updates,
        "notes": _notes(comparison),
        "not_compared": _not_compared(comparison),
        "options": differing_settings(comparison.first.settings(), comparison.second.settings()),
    }


def as_text(comparison: Comparison) -> str:
    result = as_json(comparison)
    if comparison.difference:
        step, _, gap, _ = comparison.difference
        lines = [f"The runs first differ at update {step}, in the {gap.stage}.", f"  {gap.element}:"]
        lines += [f"    {_shown(x)} in {run}" for run, x in zip(comparison.runs, gap.values, strict=True)]
        size = gap.size
    else:
        lines = [f"The runs agree through update {comparison.updates}."]
        for stage, updates in comparison.compared.items():
            if updates:
                lines.append(f"  compared in {count(len(updates), 'update')}: {stage}")
        size = comparison.tolerance.largest_gap
    if math.isfinite(size):
        lines.append(
            f"  gap {size:.2g}, tolerance {result['tolerance']:.2g}, in {comparison.tolerance.precision}"
        )
    lines += result["notes"]
    if result["options"]:
        lines.append("Options and inputs that differ:")
        lines += [f"  {name}: {_shown(a)} and {_shown(b)}" for name, (a, b) in result["options"].items()]
    if result["not_compared"]:
        lines.append("\n  ".join(["Not compared:", *result["not_compared"]]))
    return "\n".join(lines)


def _shown(value: Any) -> str:
    return excerpt(json.dumps(value, ensure_ascii=False))
