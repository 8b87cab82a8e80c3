"""What a comparison had to leave out, and what the runs would need for it."""

from plaingrpo.console import count
from plaingrpo.diff.comparison import Comparison
from plaingrpo.diff.gap import STAGES
from plaingrpo.diff.metrics import METRICS

_IN_ROLLOUTS = {
    "prompts": "prompt_ids",
    "samples": "completion_ids",
    "rewards": "rewards",
    "advantages": "advantages",
}


def not_compared(comparison: Comparison) -> list[str]:
    runs = (comparison.first, comparison.second)
    difference = comparison.difference
    missing = []
    reached = list(STAGES)
    if difference and difference.earliest == 1:  # the later stages never had their turn
        reached = reached[: STAGES.index(difference.gap.stage)]
    for stage in reached:
        if stage == "weights" and _parted_before_the_weights(comparison):
            continue
        if not comparison.compared[stage]:
            missing.append(f"{stage}: {_needs(stage)}")
    shorter, longer = sorted(runs, key=lambda run: run.last)
    if not difference and shorter.last < longer.last:
        missing.append(f"the updates after {shorter.last}: only {longer} goes on, to {longer.last}")
    if comparison.lone_tensors:
        names = sorted(comparison.lone_tensors)
        missing.append(f"{count(len(names), 'tensor')} that only one run has, such as {names[0]}")
    for run in runs:
        if run.other_metrics:
            missing.append(f"the other metrics of {run}: {', '.join(run.other_metrics)}")
    return missing


def _parted_before_the_weights(comparison: Comparison) -> bool:
    """Whether both runs have weights that would otherwise have been compared."""
    first = comparison.first
    second = comparison.second
    have_weights = (first.is_finished and second.is_finished) or first.checkpoints.keys() & second.checkpoints
    return bool(comparison.difference and have_weights)


def _needs(stage: str) -> str:
    """What both runs must have, at the same step, for a stage to be compared."""
    ways = [f"{name} in metrics.jsonl" for name, metric in METRICS.items() if metric.stage == stage]
    if stage in _IN_ROLLOUTS:
        ways.append(f"{_IN_ROLLOUTS[stage]} in rollouts.jsonl")
    if stage == "weights":
        ways.append("safetensors in final/ or checkpoint-N/")
    return f"both runs need {' or '.join(ways)}"
