"""What a search may change in an objective: the moves between parts, and the constants to estimate.

A move is a dict of new values for a few slots. A move that names a constant also has it estimated.
"""

from typing import Any

import torch
from torch import Tensor

from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import ADVANTAGE, CLIP_MAX, CLIP_MIN, PARTS, Part, Slots
from plaingrpo.audit.search import Constant
from plaingrpo.audit.step import Step

# ---------------------------------------------------------------------------- the moves

_USUAL_VALUES: dict[str, list[Any]] = {
    "epsilon": [0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5],
    "epsilon_high": [None, 0.272, 0.28, 0.3, 0.4],
    "delta": [None, 1.5, 2.0, 3.0, 4.0, 10.0],
    "beta": [0.0, 0.001, 0.005, 0.01, 0.02, 0.04, 0.05, 0.1, 0.2, 0.5, 1.0],
    "factor": [-1.0, 2.0, 1 / 2, 3.0, 1 / 3, 4.0, 1 / 4, 8.0, 1 / 8, 16.0, 1 / 16, 32.0, 1 / 32],
}
_KL_OFF_AND_ON = (0.0, 0.01)  # the second is where the estimate of a KL coefficient starts
_LARGEST_BROADCAST = 64


def choices(*slots: str) -> list[Slots]:
    """A move to each choice of these slots. For a constant, to the values that trainers usually give it."""
    moves: list[Slots] = []
    for slot in slots:
        entry = PARTS[slot]
        values = _USUAL_VALUES.get(slot, []) if isinstance(entry, Part) else list(entry)
        moves += [{slot: value} for value in values]
    return moves


def _kl_move(estimator: str, with_ratio: bool, fault: str = "right") -> Slots:
    return {"kl_estimator": estimator, "use_bias_correction_kl": with_ratio, "kl_term": fault}


def _kl_moves() -> list[Slots]:
    """Whole KL terms, since changing only the estimator or only the ratio may bring no gain."""
    moves = []
    for estimator in ("k3", "k1", "k2", "abs", "k3+"):
        moves += [_kl_move(estimator, True), _kl_move(estimator, False)]
    for fault in ("swapped", "old", "detached", "quotient", "no_exp"):
        moves += [_kl_move("k3", True, fault), _kl_move("k3", False, fault)]
    moves.append(_kl_move("k3", True, "ratio_detached"))
    moves += [_kl_move(estimator, False, "detached") for estimator in ("k1", "k2", "abs")]
    return moves


def advantage_moves(step: Step) -> list[Slots]:
    moves = choices(*ADVANTAGE)
    if "advantages" not in step.trace or step.has_token_advantages:
        moves.remove({"tied_groups": "rounded"})
    # These go together, and one alone may bring no gain.
    moves += [
        {"scale_rewards": "none", "baseline": "leave_one_out"},
        {"scale_rewards": "group", "baseline": "leave_one_out"},
        {"scale_rewards": "none", "whiten_advantages": True, "std_type": "sample"},
        {"scale_rewards": "none", "whiten_advantages": True, "std_type": "population"},
        {"baseline": "leave_one_out", "std_type": "leave_one_out"},
        {"baseline": "mean", "std_type": "sample"},
        {"scaling": "root", "std_epsilon": 1e-4},
        {"scaling": "variance", "std_epsilon": 1e-4},
        {"scaling": "mean_only", "std_epsilon": 1e-4},
        {"scaling": "mean", "scale_rewards": "group", "std_epsilon": 1e-4},
    ]
    if "ref_logps" in step.trace:
        moves += [{"kl_in_rewards": x} for x in _KL_OFF_AND_ON]
        if step.has_token_advantages:
            moves += [{"kl_in_advantages": x} for x in _KL_OFF_AND_ON]
    return moves


def loss_moves(step: Step) -> list[Slots]:
    """All but the weights, which are solved for."""
    trace = step.trace
    N = len(trace["logps"])
    moves = choices("policy", "importance_sampling_level", "ratio", "logged")
    if step.is_on_policy:  # then REINFORCE has the right gradient, and the slot "logged" tells of its value
        moves.remove({"policy": "reinforce"})
    moves += [move for move in choices("mask") if not move["mask"].endswith("_only")]  # same terms as these
    moves += [{"policy": name, "epsilon_high": None} for name in ("clip", "cispo", "capped")]
    moves += [{"policy": name, "epsilon": 0.2} for name in ("dppo", "no_minimum")]
    moves += [{"policy": name, "ratio": "product", "epsilon": 0.2} for name in ("clip", "capped")]
    sizes = [size for size in range(2, min(N, _LARGEST_BROADCAST) + 1) if N % size == 0]
    moves += [{"broadcast": float(size)} for size in [0, *sizes]]
    if step.is_tied.any():
        moves += choices("drop_tied_groups")
    if "sampler_logps" in trace:
        moves += choices("use_sampler_logps")
        moves += [move | {CLIP_MAX: None} for move in choices("correction")]
    if "entropy" in trace:
        moves += choices("entropy_mean")
    if "ref_logps" in trace:
        moves += _kl_moves()
        moves += [_kl_move(estimator, False) | {"kl_cap": None} for estimator in ("k3", "k3+")]
        moves += [{"ratio": name, "kl_ratio": "policy"} for name in formulas.WRONG_RATIOS]
        if not step.has_token_advantages:
            moves += [{"kl_in_advantages": x} for x in _KL_OFF_AND_ON]
    else:
        moves.remove({"ratio": "reference"})
    if "advantages" not in trace:
        moves += advantage_moves(step)
    return moves


def weight_moves(step: Step) -> list[Slots]:
    """With a gradient these are solved for. Without one, they can only be tried."""
    normalizers = [*formulas.normalizers(step.trace), f"constant {step.max_length}"]
    moves: list[Slots] = [{"normalizer": name} for name in normalizers]
    moves += choices("factor")
    if "ref_logps" in step.trace:
        moves += choices("beta", "kl_sign") + _kl_moves()
    return moves


# ---------------------------------------------------------------------------- the constants

_EPSILONS = [10.0**n for n in range(-9, 0)]
_SMALLEST_KL_CAP = 0.5


def advantage_constants(s: Slots) -> dict[str, Constant]:
    constants = {}
    for name in ("kl_in_rewards", "kl_in_advantages"):
        if s[name]:
            constants[name] = Constant(is_smooth=True, off=0.0)
    if s["scale_rewards"] != "none":
        constants["std_epsilon"] = Constant(lambda: _EPSILONS, is_smooth=True, off=0.0)
    return constants


def loss_constants(step: Step, s: Slots) -> dict[str, Constant]:
    t = step.tokens
    constants = {}
    if "advantages" not in step.trace:
        constants = advantage_constants(s)
    elif s["kl_in_advantages"] and not step.has_token_advantages:
        constants["kl_in_advantages"] = advantage_constants(s)["kl_in_advantages"]

    constants |= _policy_constants(step, s)
    if s["correction"] != "none":
        gap = (t.old - t.sampler).where(t.mask, 0)
        if s["correction"].startswith("sequence"):
            gap = gap.sum(1, keepdim=True)
        weight = gap.exp()
        is_smooth = s["correction"].endswith("truncate")
        constants[CLIP_MAX] = _limit(weight, t.mask & (weight > 1), is_smooth)
        constants[CLIP_MIN] = _limit(weight, t.mask & (weight < 1), is_smooth)
    if "ref_logps" in step.trace:
        kl = step.kl(s | {"kl_cap": None, "use_bias_correction_kl": False}).values.abs()
        # A capped KL still has a gradient if a ratio multiplies it.
        is_smooth = s["use_bias_correction_kl"] or s["kl_estimator"] == "k3+"
        constants["kl_cap"] = _limit(kl, t.mask & (kl > _SMALLEST_KL_CAP), is_smooth)
    return constants


def _policy_constants(step: Step, s: Slots) -> dict[str, Constant]:
    policy = s["policy"]
    if policy in ("unclipped", "reinforce"):
        return {}
    if policy == "sapo":
        temperature = Constant(is_smooth=True, off=1.0)
        return {"sapo_temperature_pos": temperature, "sapo_temperature_neg": temperature}

    t = step.tokens
    ratio = step.ratio(s)
    A = step.trained_on(s)[0][step.subset]
    if policy == "clip" and not s["broadcast"]:  # the minimum lets each edge bind for one sign only
        meets_high = t.mask & (A > 0)
        meets_low = t.mask & (A < 0)
    else:
        meets_high = t.mask & (ratio > 1)
        meets_low = t.mask & (ratio < 1)
    if policy == "cispo":
        return {
            "epsilon_high": _limit(ratio, t.mask, is_smooth=True),
            "cispo_floor": _limit(ratio, meets_low, is_smooth=True),
        }

    moved = t.logps.exp() * (1 - 1 / ratio) if policy == "dppo" else ratio - 1  # what epsilon bounds
    meets_either = (meets_high & (moved > 0)) | (meets_low & (moved < 0))
    constants = {
        "epsilon": _limit(moved.abs(), meets_either)._replace(off=0.2),
        "epsilon_high": _limit(moved, meets_high),
    }
    if policy == "clip":
        constants["delta"] = _limit(ratio, t.mask & (ratio > 1) & (A < 0))
    if policy == "dppo":
        constants["dppo_kl_coef"] = Constant(is_smooth=True, off=0.0)
    return constants


def _limit(values: Tensor, where: Tensor, is_smooth: bool = False) -> Constant:
    """An edge or a cap on these values. The trace can only place it between those that its tokens have."""

    def between() -> list[float]:
        counted = where & (values > 0) & values.isfinite()
        rising = values.expand_as(counted)[counted].unique()
        below_all = rising[:1] / 2
        above_all = rising[-1:] * 1.5
        return torch.cat([below_all, (rising[1:] + rising[:-1]) / 2, above_all]).tolist()

    return Constant(between, is_smooth)
