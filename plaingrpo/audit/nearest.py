"""What to say when nothing fits: how close the search came, and where the rest lies."""

from torch import Tensor

from plaingrpo.audit.catalogue import Slots, changed_slots
from plaingrpo.audit.figures import decimals, share
from plaingrpo.audit.step import Step
from plaingrpo.audit.weight_fit import WeightFit
from plaingrpo.audit.words import brief_text_of

_TOO_FAR = 0.25  # a fit that misses by more than this share of the result would only mislead
_TIGHT = 2.5  # a description may hold for up to this many times the tokens that are wrong,
_MOST_COVERED = 0.7  # and for up to this share of all


def nearest(step: Step, slots: Slots, stage: str) -> list[str]:
    """The report's lines on the nearest fit to the advantages or the gradient."""
    actual = step.actual(stage)
    fit = WeightFit(step) if stage == "logps_grad" else None

    def with_weights(s: Slots) -> Slots:
        return next(fit.named(s), fit.fitted(s)) if fit else s

    def misses(s: Slots) -> int:
        return int(step.is_wrong(with_weights(s), stage).sum())

    # Least squares bends the parts toward what it cannot explain, so we undo what wins no elements.
    nearly_all = 0.9 * int(actual.count_nonzero())
    for name in changed_slots(slots, step.reference):
        rounded = decimals(slots[name], most_digits=1) if isinstance(slots[name], float) else []
        plainer = min((slots | {name: x} for x in [step.reference[name], *rounded]), key=misses)
        if misses(plainer) <= min(misses(slots), nearly_all):
            slots = plainer
    slots = with_weights(slots)

    size = share(step.expected(slots, stage).value - actual, actual)
    if size > _TOO_FAR:
        return _place(step, step.reference, step.is_wrong(step.reference, stage))
    wrong = step.is_wrong(slots, stage)
    parts = "; ".join(brief_text_of(name, slots[name]) for name in changed_slots(slots, step.reference))
    return [
        f"  The nearest fit, which is no finding: {parts or 'the reference'}.",
        f"  It misses {int(wrong.sum())} of the elements, by {size:.2g} of the whole.",
        *_place(step, slots, wrong),
    ]


def _place(step: Step, slots: Slots, wrong: Tensor) -> list[str]:
    """The tightest description such as "ratio ≥ 1.3" that holds for every wrong token, if one is tight."""
    if wrong.dim() < 2 or wrong.sum() < 2:
        return []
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
        "entropy": step.trace.get("entropy", t.mask),
    }
    covered = {}
    for name, feature in features.items():
        values = feature.double().expand_as(wrong)
        low, high = values[wrong].aminmax()
        covered[f"{name} ≥ {low:.3g}"] = int((values[t.mask] >= low).sum())
        covered[f"{name} ≤ {high:.3g}"] = int((values[t.mask] <= high).sum())
    tightest = min(covered, key=covered.__getitem__)
    if covered[tightest] > min(_TIGHT * int(wrong.sum()), _MOST_COVERED * int(t.mask.sum())):
        return []
    return [f"  The difference is only on tokens with {tightest}."]
