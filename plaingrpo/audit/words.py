"""Puts an objective into words, as findings."""

from typing import Any

from plaingrpo.audit.catalogue import (
    BUG,
    CONVENTION,
    PARTS,
    VALUE,
    Part,
    Slots,
    changed_slots,
    part_of,
)
from plaingrpo.audit.figures import share
from plaingrpo.audit.step import Step
from plaingrpo.audit.verdict import Finding


def _filled(template: str, value: Any) -> str:
    """A Part's words, with the slot's number in them. In a value such as "constant 512", that is the size."""
    if isinstance(value, str):
        return template.format(value.partition(" ")[2])
    return template.format("none" if value is None else f"{value:g}")


def finding_id(slot: str, value: Any) -> str:
    """A constant's id leaves out its value: `beta`, but `normalizer=constant`."""
    if isinstance(PARTS[slot], Part):
        return slot
    return f"{slot}={str(value).lower().split()[0]}"


def findings(step: Step, slots: Slots, stages: list[str]) -> list[Finding]:
    """One for each slot in which an objective that reproduces these stages differs from the reference."""
    return [_finding(step, slots, slot, stages) for slot in changed_slots(slots, step.reference)]


def _finding(step: Step, slots: Slots, slot: str, stages: list[str]) -> Finding:
    value = slots[slot]
    without = slots | {slot: step.reference[slot]}
    is_only_logged = stages == ["loss", "logps_grad"] and step.agrees(without, ["logps_grad"])
    stage = "loss" if is_only_logged else stages[-1]
    result = step.expected(slots, stage).value
    size = share(step.expected(without, stage).value - result, result)

    whose = part_of(slot, value).whose
    if slot == "factor" and value > 0 and not (value.is_integer() or (1 / value).is_integer()):
        whose = "no trainer that we know"  # and no known bug either
    elif is_only_logged and slot in ("policy", "kl_estimator") and whose != BUG:
        whose = VALUE
    kind = whose if whose in (BUG, VALUE) else CONVENTION
    return Finding(finding_id(slot, value), kind, text_of(slot, value), size, "" if whose == kind else whose)


def cause(slots: Slots, reference: Slots) -> str:
    """All of an objective's findings in one line."""
    return "; and ".join(text_of(slot, slots[slot]) for slot in changed_slots(slots, reference))


def text_of(slot: str, value: Any) -> str:
    """What it means that a slot has this value, and what to do about it."""
    text = _statement(slot, value)
    flags = flags_of(slot, value)
    if flags:
        return f"{text}: it matches with {flags}"
    if slot == "factor" and value > 0:
        return (
            f"{text}: divided twice, or not at all, by the accumulation steps or the ranks? "
            "Or does the normaliser count other tokens, such as masked ones?"
        )
    return text


def flags_of(slot: str, value: Any) -> str:
    """Those that make the reference compute it, if there are any."""
    return _filled(part_of(slot, value).flags, value)


def _statement(slot: str, value: Any) -> str:
    text = part_of(slot, value).text
    if slot == "beta" and value == 0:
        return "the KL term is missing"
    if slot == "std_epsilon" and value == 0:
        return text.format("0, or too small to measure")
    if slot not in ("factor", "logged_factor"):
        return _filled(text, value)

    text = text.format(f"{value:g} times")
    if value == 0:
        return f"{text}: is something detached?"
    if value < 0:
        return f"{text}: the sign is wrong"
    return text
