"""Puts an objective into words: its findings, and its formula."""

from typing import Any

from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import (
    BUG,
    CLIP_MAX,
    CLIP_MIN,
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


def _shown(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else f"{value:g}"


def _filled(template: str, value: Any) -> str:
    """A Part's words, with the slot's number in them. In a value such as "constant 512", that is the size."""
    number = value.partition(" ")[2] if isinstance(value, str) else _shown(value)
    return template.replace("{}", number)


# ---------------------------------------------------------------------------- findings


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
    if slot == "factor" and value > 0 and not _is_whole(value):
        whose = "no trainer that we know"  # and no known bug either
    elif is_only_logged and slot in ("policy", "kl_estimator") and whose != BUG:
        whose = VALUE
    kind = whose if whose in (BUG, VALUE) else CONVENTION
    return Finding(finding_id(slot, value), kind, text_of(slot, value), size, "" if whose == kind else whose)


def _is_whole(factor: float) -> bool:
    return factor.is_integer() or (1 / factor).is_integer()


def cause(slots: Slots, reference: Slots) -> str:
    """All of an objective's findings in one line."""
    return "; and ".join(text_of(slot, slots[slot]) for slot in changed_slots(slots, reference))


def text_of(slot: str, value: Any) -> str:
    """What it means that a slot has this value, and what to do about it."""
    text = _statement(slot, value)
    flags = flags_of(slot, value)
    if flags:
        return f"{text}: it matches with {flags}"
    if slot == "factor" and value > 0 and _is_whole(value):
        return f"{text}: divided twice, or not at all, by the accumulation steps or the ranks?"
    if slot == "factor" and value > 0:
        return f"{text}: does the normaliser count other tokens, such as masked ones or another batch's?"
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

    is_fraction = 0 < abs(value) < 1 and _is_whole(value)
    text = text.format(f"1/{1 / value:g} of" if is_fraction else f"{value:g} times")
    if value == 0:
        return f"{text}: is something detached?"
    if value < 0:
        return f"{text}: the sign is wrong"
    return text


# ---------------------------------------------------------------------------- the formula

_WITHOUT_SYMBOL = (
    "scaling grouping unscored masked_rows lone_group kl_in_rewards broadcast kl_term mask drop_tied_groups"
).split()


def formula(s: Slots, has_loss: bool) -> list[str]:
    """The objective's lines, in the notation of grpo.py. What has no symbol is named at the end."""
    lines = [f"A = {_advantage(s)}"]
    if has_loss:
        if s["policy"] != "reinforce":
            lines.append(f"ρ = {_ratio(s)}")
        lines.append(f"p = {_policy(s)}")
        if s["beta"]:
            lines += [f"k = {_kl(s)}", "u = log(π_ref / π)"]
        lines.append(f"w = {_symbols(s, 'normalizer')}")
        if s["beta"] and s["kl_normalizer"]:
            lines.append(f"v = {_symbols(s, 'kl_normalizer')}")
        lines.append(f"L = {_loss(s)}")
    for slot in _WITHOUT_SYMBOL:
        is_in_formula = (slot, s[slot]) == ("scaling", "mean")
        if s[slot] and part_of(slot, s[slot]).text and not is_in_formula:
            lines.append(f"except that {_statement(slot, s[slot])}")
    return [f"  {line}" for line in lines]


def _symbols(s: Slots, slot: str) -> str:
    """A slot's formula, or its words where it has none."""
    part = part_of(slot, s[slot])
    return _filled(part.formula or part.text.partition(": ")[2], s[slot])


def _advantage(s: Slots) -> str:
    line = f"(R - {_symbols(s, 'baseline')})"
    if s["scale_rewards"] != "none":
        divisor = "mean" if s["scaling"] == "mean" else _symbols(s, "std_type")
        if s["scale_rewards"] == "batch":
            divisor = f"batch {divisor}"
        line += f" / ({divisor} + {s['std_epsilon']:g})"
    if s["whiten_advantages"]:
        line += ", whitened"
    if s["kl_in_advantages"]:
        line += f" - {s['kl_in_advantages']:g} Σ_(s ≥ t) log(π_old / π_ref)"
    return line


def _ratio(s: Slots) -> str:
    line = _symbols(s, "ratio")
    if s["use_sampler_logps"]:
        line = line.replace("old", "sampler")
    if s["importance_sampling_level"] == "sequence":
        line = f"the completion's geometric mean of {line}"
    return line


def _policy(s: Slots) -> str:
    low, high = formulas.edges(s)
    line = _symbols(s, "policy").format(
        low=_shown(low),
        high=_shown(high),
        epsilon=_shown(s["epsilon"]),
        epsilon_high=_shown(high - 1),
        floor=_shown(s["cispo_floor"] or 0),
        cap=_shown(s["epsilon_high"] or 5),
        dppo_kl_coef=_shown(s["dppo_kl_coef"]),
    )
    if s["policy"] == "clip" and s["ratio"] == "ignored":  # at a ratio of 1, no clip could show
        line = "-ρ A"
    elif s["policy"] == "clip" and s["delta"]:
        line += f", and at most {s['delta']:g} |A|"
    if s["correction"] != "none":
        line += (
            f", times π_old / π_sampler ({s['correction']}: {_shown(s[CLIP_MIN])} to {_shown(s[CLIP_MAX])})"
        )
    return line


def _kl(s: Slots) -> str:
    line = _symbols(s, "kl_estimator")
    if s["kl_cap"]:
        line += f", capped at {s['kl_cap']:g}"
    if formulas.kl_has_wrong_ratio(s):
        line += ", times ρ"
    elif s["use_bias_correction_kl"]:
        line += ", times π / π_old"
    return line


def _loss(s: Slots) -> str:
    terms = "w p"
    if s["beta"]:
        sign = "+" if s["kl_sign"] == "added" else "-"
        weight = "v" if s["kl_normalizer"] else "w"
        terms += f" {sign} {s['beta']:g} {weight} k"
    line = f"Σ ({terms})"
    if s["factor"] != 1:
        line = f"{s['factor']:g} {line}"
    if s["entropy_coef"]:
        line += f" - {s['entropy_coef']:g} × the mean entropy"
    return line
