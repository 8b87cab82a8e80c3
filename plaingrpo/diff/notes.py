"""What a comparison means: how sure its step is, and where to look for the cause."""

from plaingrpo.console import count
from plaingrpo.diff.comparison import Comparison, Difference
from plaingrpo.diff.rollouts import flipped_completions

_REPLAY = "To compare the rest, train one run on the other's samples, with --replay {}/rollouts.jsonl."
_OPTIMIZER = "the optimizer: its betas, epsilon, bias correction and weight decay, or the gradient's clipping"
_CARRIED_OVER = "what else an update hands on: a gradient that is not cleared, π_old, or the reference"
_NEAR_THE_LIMIT = 10  # times below it


def notes(comparison: Comparison) -> list[str]:
    sentences = []
    difference = comparison.difference
    if difference:
        if difference.earliest < difference.step:
            sentences.append(
                "The step is uncertain, since the logs are sparse: the runs may have parted in any update "
                f"from {difference.earliest} to {difference.step}, and at another stage. Log every update."
            )
        sentences += _causes(comparison, difference)
    elif comparison.tolerance.largest_gap > comparison.tolerance.at_first:
        sentences.append("The gaps grew slowly, as rounding does. A small fault could hide in them.")
    for run in (comparison.first, comparison.second):
        is_assumed = run.config.get("dtype") is None and comparison.tolerance.precision == "float32"
        if is_assumed and not comparison.tolerance.is_given:
            sentences.append(
                f'{run} is taken to be float32. If it is not, give it a config.json with its "dtype".'
            )
    return sentences


def _causes(comparison: Comparison, difference: Difference) -> list[str]:
    step = difference.step
    stage = difference.gap.stage
    runs = (comparison.first, comparison.second)
    replay = _REPLAY.format(comparison.first if comparison.first.sampling_updates else comparison.second)
    flips = _flips(comparison, difference)
    if flips:
        return [flips, replay]

    causes = []
    is_other_draw = stage == "samples" and comparison.saw_weights_after(step - 1)
    if stage == "weights":
        if _trained_alike(comparison, step):
            causes.append(f"Update {step} agrees up to its weights. That points at {_OPTIMIZER}.")
    elif stage in ("samples", "loss", "gradient norm") and _trained_alike(comparison, step - 1):
        if not comparison.saw_weights_after(step - 1):
            causes.append(f"Update {step - 1} agrees, and the next does not. That points at {_OPTIMIZER}.")
            causes.append(f"If the weights after update {step - 1} agree too, look at {_CARRIED_OVER}.")
        elif not is_other_draw:
            causes.append(
                f"The weights agree before this update. Look at the objective, and at {_CARRIED_OVER}."
            )
    if stage == "samples" and difference.gap.drifts and step == 1:
        causes.append(
            "Nothing is trained yet. Look at the starting weights, the model's code and the sampler."
        )
    if stage == "prompts" and all(run.config.get("dynamic_sampling") for run in runs):
        causes += [
            "With --dynamic_sampling the prompts follow the samples, so rounding can change them.",
            replay,
        ]
    # Without the samples themselves, a mean reward may be the first sign that they differ.
    may_be_samples = stage == "rewards" and not all(step in run.sampling_updates for run in runs)
    if (stage == "samples" or may_be_samples) and any(run.sampling_updates for run in runs):
        causes.append(f"Runs that sample other tokens part for good. {replay}")
    if difference.gap.drifts and _crept(comparison, difference):
        causes.append("The gap crept up to the tolerance, as rounding can too. To tell, run both in float64.")
    return causes


def _trained_alike(comparison: Comparison, step: int) -> bool:
    """Whether an update's loss or gradient norm was compared. Before the first difference, they agreed."""
    return step in comparison.compared["loss"] or step in comparison.compared["gradient norm"]


def _crept(comparison: Comparison, difference: Difference) -> bool:
    tolerance = comparison.tolerance
    return tolerance.precision != "float64" and tolerance.largest_gap * _NEAR_THE_LIMIT > difference.gap.size


def _flips(comparison: Comparison, difference: Difference) -> str | None:
    """Says so, if the samples part in the way that rounding makes them."""
    first = comparison.first
    second = comparison.second
    step = difference.step
    is_a_token = difference.gap.stage == "samples" and not difference.gap.drifts
    if not is_a_token or step not in first.sampling_updates & second.sampling_updates:
        return None
    if first.config.get("seed") != second.config.get("seed"):
        return None
    flipped = flipped_completions(first.sampled(step), second.sampled(step))
    if not flipped:
        return None
    words = (
        f"It looks as if rounding flipped a sampled token, in {count(flipped, 'completion')}: the others "
        "agree, and so do the log-probs up to there. From here on the runs train on different samples."
    )
    if comparison.tolerance.precision == "float64":
        words += " In float64 that is most unlikely, so look at the sampler too."
    return words
