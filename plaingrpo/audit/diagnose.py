"""Finds the objectives that reproduce a stage. The gradient picks the parts, and the loss checks them."""

from collections.abc import Iterable
from functools import partial
from itertools import product

from plaingrpo.audit import search_space as space
from plaingrpo.audit.catalogue import BUG, PARTS, VALUE, Slots, changed_slots, key_of, part_of
from plaingrpo.audit.figures import MOST_DIGITS, chance_of_rounding, decimals, digits, whole_factor
from plaingrpo.audit.search import NUDGE, Search
from plaingrpo.audit.step import Step
from plaingrpo.audit.weight_fit import WeightFit

_GRADIENT = ["logps_grad"]
_BOTH = ["loss", "logps_grad"]


def diagnose(step: Step, stages: list[str], reshaped: Step | None = None) -> list[Slots]:
    """The objectives that fit, starting with the one that assumes least. They may fit the gradient alone.

    `stages` are the advantages, or the loss and its gradient, or one of those two.

    `reshaped` is a step of the same trainer on a batch of another shape, whose gradient must fit too.
    """
    if stages == ["advantages"]:
        return _of_advantages(step)
    if stages == ["loss"]:
        return _of_loss_alone(step)
    return _of_gradient(step, reshaped)


# ---------------------------------------------------------------------------- choosing among fits

_SAME_PRICE = 0.25  # explanations whose prices differ by less are listed together
_MOST_LISTED = 4
_MOST_TRIED = 300


def price(slots: Slots, reference: Slots) -> float:
    """How much an explanation assumes: about 1 for each difference, and more for a bug or a long number."""
    total = 0.0
    for slot in changed_slots(slots, reference):
        value = slots[slot]
        part = part_of(slot, value)
        if part.whose == BUG:
            total += 1.1
        elif part.whose == VALUE:
            total += 0.9
        else:
            total += 1.0 if part.flags else 1.05
        if isinstance(value, float) and value:
            length = min(digits(value), digits(1 / value))
            total += 0.1 * length if length <= MOST_DIGITS else 1.5
    return total


def _simplest(step: Step, candidates: Iterable[Slots], stages: list[str]) -> list[Slots]:
    """Of the candidates that agree, those that assume least."""
    price_of = partial(price, reference=step.reference)
    unique = {key_of(slots): slots for slots in candidates}
    found: dict[str, Slots] = {}  # by what they would report
    highest_price = float("inf")
    for slots in sorted(unique.values(), key=price_of)[:_MOST_TRIED]:
        if price_of(slots) > highest_price or len(found) == _MOST_LISTED:
            break
        report = str([(slot, slots[slot]) for slot in changed_slots(slots, step.reference)])
        if report not in found and step.agrees(slots, stages):
            found[report] = slots
            highest_price = min(highest_price, price_of(slots) + _SAME_PRICE)
    return list(found.values())


# ---------------------------------------------------------------------------- the advantages

_ADVANTAGE_BUDGET = 600


def _of_advantages(step: Step) -> list[Slots]:
    actual = step.actual("advantages")
    size = float(actual.norm()) or 1.0
    error = step.error_of("rewards", "advantages")
    if error < 1e-5:  # the error of a wide type has room for long sums, which a group does not need
        error /= 3
    search = Search(
        step.reference,
        residual=lambda slots: (step.advantages(slots).value - actual) / size,
        agrees=lambda slots: step.agrees(slots, ["advantages"]),
        moves=space.advantage_moves(step),
        constants=space.advantage_constants,
        noise=max(1e-24, error**2),
        budget=_ADVANTAGE_BUDGET,
    )
    best = search.best(step.reference)
    return _simplest(step, search.equals(best), ["advantages"])


# ---------------------------------------------------------------------------- the gradient

_ROUNDS = 3  # a large trace is searched on a few completions, and each round adds those that fit worst
_TOKENS_A_ROUND = 3072
_GRADIENT_BUDGET = 2500  # on that many tokens


def _of_gradient(step: Step, reshaped: Step | None) -> list[Slots]:
    fit = WeightFit(step)
    shapes = _terms_that_fit(step, fit)
    # These masks give the same terms, and differ in the weights alone.
    shapes += [s | {"mask": f"{s['mask']}_only"} for s in shapes if f"{s['mask']}_only" in PARTS["mask"]]
    # On one shape, the padded width times a factor could be any constant. On two it shows.
    scalable = ("padded",) if reshaped else ()
    candidates: list[Slots] = []
    for shape in shapes:
        candidates += fit.named(shape, scalable)
    if reshaped:
        candidates = [slots for slots in candidates if reshaped.agrees(slots, _GRADIENT)]

    found = _simplest(step, candidates, _GRADIENT)
    if not found or "loss" not in step.trace:
        return found
    with_loss = _simplest(step, candidates, _BOTH)
    for slots in found:
        with_loss = with_loss or _read_off_the_loss(step, slots, candidates)
    return with_loss or found


def _terms_that_fit(step: Step, fit: WeightFit) -> list[Slots]:
    """The objectives whose terms give the gradient under some weights."""
    N, T = step.mask.shape
    best = step.reference
    subset: list[int] = []
    for _ in range(_ROUNDS):
        worst_first = fit.residual(best).square().sum(1).argsort(descending=True).tolist()
        unseen = [n for n in worst_first if n not in subset]
        subset += unseen[: max(3, _TOKENS_A_ROUND // T)]
        search = _gradient_search(step.but(subset=subset))
        best = search.best(best)
        if not search.agrees(best):
            break
        shapes = sorted(search.equals(best), key=lambda slots: price(slots, step.reference))
        if len(subset) == N or any(fit.agrees(slots) for slots in shapes[:3]):
            return shapes
    return []


def _gradient_search(step: Step) -> Search:
    fit = WeightFit(step)
    return Search(
        step.reference,
        residual=fit.residual,
        agrees=fit.agrees,
        moves=space.loss_moves(step),
        constants=partial(space.loss_constants, step),
        noise=fit.noise,
        budget=_GRADIENT_BUDGET * _TOKENS_A_ROUND // max(_TOKENS_A_ROUND, step.mask.numel()),
    )


# ---------------------------------------------------------------------------- the loss

_BEYOND_CHANCE = 2e-3  # a constant is read off the loss only if its roundness is this unlikely
_LARGEST_LOGGED_FACTOR = 64
_FALSE_FIT_RATE = 0.05  # at most this likely is a fit by chance, among all that are tried on a loss alone
_MOST_TOKENS_FOR_PAIRS = 8 * _TOKENS_A_ROUND


def _read_off_the_loss(step: Step, fitted: Slots, candidates: list[Slots]) -> list[Slots]:
    """`fitted` gives the gradient but not the loss. The loss is one number, so it can give one constant."""
    found: list[tuple[float, Slots]] = []  # each with the chance that it fits by luck
    for slots, name in _unsettled_constants(step, fitted, candidates):
        value = _solve_for(step, slots, name)
        if not value > 0:
            continue
        # A third digit is allowed only if the gradient shows that the constant is not the reference's.
        most_digits = 2 if slots[name] == step.reference[name] else 3
        for rounded in decimals(value, most_digits):
            chance = chance_of_rounding(value, rounded)
            if chance < _BEYOND_CHANCE:
                found.append((chance, slots | {name: rounded}))

    expected = step.expected(fitted, "loss")
    if expected.above < _BEYOND_CHANCE * expected.value.abs():
        factor = float(step.actual("loss") / expected.value)
        if 1 / _LARGEST_LOGGED_FACTOR <= abs(factor) <= _LARGEST_LOGGED_FACTOR:
            found.append((0.0, fitted | {"logged_factor": whole_factor(factor)}))

    for _, slots in sorted(found, key=lambda pair: pair[0]):
        if step.agrees(slots, _BOTH):
            return [slots]
    return []


def _unsettled_constants(step: Step, fitted: Slots, candidates: list[Slots]) -> list[tuple[Slots, str]]:
    """Objectives, each with a constant that changes the loss but not the gradient."""
    constants = space.loss_constants(step, fitted)
    unsettled = [(fitted, name) for name, constant in constants.items() if not constant.is_smooth]
    for slots in candidates:
        has_same_weights = all(slots[name] == fitted[name] for name in ("normalizer", "kl_normalizer"))
        if has_same_weights and slots["kl_term"] in ("detached", "no_exp"):
            unsettled.append((slots, "beta"))
    if "entropy" in step.trace:
        unsettled += [(fitted | move, "entropy_coef") for move in space.choices("entropy_mean")]
    return unsettled


def _solve_for(step: Step, slots: Slots, name: str) -> float:
    """The constant that gives the trace's loss, or 0. Newton's method, on a nearly straight function."""
    actual = float(step.actual("loss"))
    starts = {"epsilon_high": slots["epsilon"], "beta": 0.01, "entropy_coef": 0.01}
    value: float = slots[name] or starts.get(name, 0.0)
    for _ in range(3):
        if not value:
            break
        here = float(step.loss(slots | {name: value}))
        there = float(step.loss(slots | {name: value * (1 + NUDGE)}))
        if there == here:
            return 0.0
        slope = (there - here) / (value * NUDGE)
        value += (actual - here) / slope
    return value


def _of_loss_alone(step: Step) -> list[Slots]:
    """Without a gradient there is one number, which some of many candidates would fit by chance.

    So we try only one or two changes, with the usual constants, and only if the fit is too close for chance.
    """
    of_weights = space.weight_moves(step)
    moves = space.loss_moves(step) + space.choices("mask", "epsilon", "epsilon_high", "delta") + of_weights
    found = _loss_fits(step, moves, [{}])
    if not found and step.mask.numel() <= _MOST_TOKENS_FOR_PAIRS:
        found = _loss_fits(step, moves, of_weights)
    return found


def _loss_fits(step: Step, first_moves: list[Slots], second_moves: list[Slots]) -> list[Slots]:
    actual = step.actual("loss")
    expected = step.expected(step.reference, "loss")
    tries = len(first_moves) * len(second_moves)
    window = _FALSE_FIT_RATE * (expected.value - actual).abs() / tries
    if window <= expected.above / 30:  # rounding alone would push even the right objective out of it
        return []
    close = []
    for first, second in product(first_moves, second_moves):
        slots = step.reference | first | second
        if first.keys().isdisjoint(second) and (step.loss(slots) - actual).abs() <= window:
            close.append(slots)
    return _simplest(step, close, ["loss"])
