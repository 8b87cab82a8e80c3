"""What to say when nothing fits: how close the search came, and where the rest lies."""

from collections.abc import Callable

from torch import Tensor

from plaingrpo.audit.catalogue import Slots, changed_slots
from plaingrpo.audit.diagnose import price
from plaingrpo.audit.figures import decimals, share
from plaingrpo.audit.step import Step
from plaingrpo.audit.weight_fit import WeightFit
from plaingrpo.audit.words import brief_text_of
from plaingrpo.console import count

_TOO_FAR = 0.25  # a fit that misses by more than this share of the result would only mislead
_MOST_LISTED = 8  # completions


def nearest(step: Step, slots: Slots, stage: str) -> str | None:
    """A remark on the nearest fit to the advantages or the gradient, if there is anything to say."""
    actual = step.actual(stage)
    fit = WeightFit(step) if stage == "logps_grad" else None

    def with_weights(s: Slots) -> Slots:
        if not fit:
            return s
        return min(fit.named(s), key=lambda named: price(named, step.reference), default=fit.fitted(s))

    def is_wrong(s: Slots) -> Tensor:
        return step.expected(s, stage).excess(actual) > 1

    if fit and fit.agrees_with_free_weights(slots):
        slots = _simplified(step, slots, stage, lambda s: 0 if fit.agrees_with_free_weights(s) else 1)
        return (
            f"{_heading(step, slots)} It needs a weight for each completion that no known normaliser gives. "
            "Do you have micro_batch ids?"
        )

    slots = with_weights(_simplified(step, slots, stage, lambda s: int(is_wrong(with_weights(s)).sum())))
    size = share(step.expected(slots, stage).value - actual, actual)
    if size > _TOO_FAR:
        place = _place(step, step.reference, is_wrong(step.reference))
        return f"It differs {place}." if place else None
    wrong = is_wrong(slots)
    if not wrong.any():
        return f"{_heading(step, slots)} It fits, but only with constants that are not round numbers."
    miss = f"It misses {count(int(wrong.sum()), 'element')}, by {size:.2g} of the whole"
    place = _place(step, slots, wrong)
    return f"{_heading(step, slots)} {miss}: {place}." if place else f"{_heading(step, slots)} {miss}."


def _heading(step: Step, slots: Slots) -> str:
    parts = "; ".join(brief_text_of(slot, slots[slot]) for slot in changed_slots(slots, step.reference))
    return f"The nearest fit, which is no finding: {parts or 'the reference'}."


def _simplified(step: Step, slots: Slots, stage: str, misses: Callable[[Slots], int]) -> Slots:
    """Least squares bends the parts toward what it cannot explain, so we undo what wins no elements."""
    nearly_all = 0.9 * int((step.actual(stage) != 0).sum())
    fewest = misses(slots)
    for name in changed_slots(slots, step.reference):
        values = [step.reference[name]]
        if isinstance(slots[name], float):
            values += decimals(slots[name], most_digits=1)
        counts = [misses(slots | {name: value}) for value in values]
        if min(counts) <= fewest and min(counts) < nearly_all:
            fewest = min(counts)
            slots = slots | {name: values[counts.index(fewest)]}
    return slots


def _place(step: Step, slots: Slots, wrong: Tensor) -> str | None:
    """The tightest simple description of the wrong elements, which are [N] or [N, T]."""
    if wrong.dim() == 2 and wrong.sum() > 1:
        covered = _descriptions(step, slots, wrong)
        tightest = min(covered, key=covered.__getitem__)
        is_tight = covered[tightest] <= 2.5 * int(wrong.sum())
        leaves_some_out = covered[tightest] <= 0.7 * int(step.mask.sum())
        if is_tight and leaves_some_out:
            return f"only on tokens with {tightest}"
    completions = wrong.view(len(wrong), -1).any(1).nonzero()[:, 0].tolist()
    if len(completions) == 1:
        return f"only in completion {completions[0]}"
    if 0 < len(completions) <= min(_MOST_LISTED, len(wrong) / 2):
        return f"only in completions {', '.join(map(str, completions))}"
    return None


def _descriptions(step: Step, slots: Slots, wrong: Tensor) -> dict[str, int]:
    """Descriptions such as "ratio ≥ 1.3" that hold for every wrong token, and for how many in all."""
    t = step.tokens
    tokens_so_far = t.mask.cumsum(1)
    lengths = tokens_so_far[:, -1:]
    features = {
        "u": t.ref - t.logps,
        "ratio": step.ratio(slots),
        "A": step.trained_on(slots)[0],
        "log-prob": t.logps,
        "position": tokens_so_far - 1,
        "tokens after them": lengths - tokens_so_far,
        "length": lengths,
        "old / sampler": (t.old - t.sampler).exp(),
    }
    if "entropy" in step.trace:
        features["entropy"] = step.trace["entropy"]
    covered = {}
    for name, feature in features.items():
        values = feature.double().expand_as(wrong)
        low, high = values[wrong].aminmax()
        covered[f"{name} ≥ {low:.3g}"] = int((t.mask & (values >= low)).sum())
        covered[f"{name} ≤ {high:.3g}"] = int((t.mask & (values <= high)).sum())
    return covered
