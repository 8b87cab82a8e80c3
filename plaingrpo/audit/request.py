"""From the options of `check` or `probe` to the objective that a trace is held to."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from plaingrpo import UserError, Values
from plaingrpo.audit import formulas
from plaingrpo.audit.catalogue import PARTS, Slots, slots_of
from plaingrpo.audit.step import Step
from plaingrpo.audit.trace import Trace
from plaingrpo.config import Config
from plaingrpo.config.options import declared

PRECISIONS = ("float64", "float32", "float16", "bfloat16")

# The options of Config that apply to a trace. Those that only steer the training loop cannot show in one.
_OF_THE_LOOP = ("dynamic_sampling", "sync_ref_model", "ref_model")
FLAGS = ["model", "temperature", "max_completion_length", "per_device_train_batch_size"]
FLAGS += [
    name
    for name, option in declared(Config).items()
    if option.topic == "Objective" and not name.startswith(_OF_THE_LOOP)
]

_NEEDED_ARRAYS = {  # for each option that is on
    "beta": "ref_logps",
    "entropy_coef": "entropy",
    "use_sampler_logps": "sampler_logps",
    "vllm_importance_sampling_correction": "sampler_logps",
}
_FINDINGS_WITHOUT_SLOT = (
    "logps prompt_ids precision stop_token rows result arrays sampler_logps logps_grad".split()
)


@dataclass(frozen=True)
class Request:
    """What the caller asked for."""

    cfg: Config
    flags: Values  # the options that were given, and did not come from --like
    precision: torch.dtype
    accepted: list[str]

    @property
    def allows_either_side_of_the_filter(self) -> bool:
        """A preset's trainer drops tied groups outside its loss, so a trace of that loss may count them."""
        return self.cfg.drop_tied_groups and "drop_tied_groups" not in self.flags


def read_request(trace: Trace, precision: str | None, accept: Iterable[str], flags: Values) -> Request:
    for name in sorted(flags):
        if name not in FLAGS:
            raise UserError(f"{name} does not apply to a trace. These do: {', '.join(FLAGS)}")
    if precision not in (None, *PRECISIONS):
        raise UserError(f"precision must be float64, float32, float16 or bfloat16, not {precision!r}")
    accepted = [accept] if isinstance(accept, str) else list(accept)
    for name in accepted:
        if str(name).partition("=")[0] not in (*PARTS, *_FINDINGS_WITHOUT_SLOT):
            raise UserError(f"{name!r} is not the id of a finding: a report shows each id in brackets")

    options: Values = {"per_device_train_batch_size": len(trace["logps"])} | flags
    cfg = Config(**options)
    reaches_a_result = "loss" in trace or "logps_grad" in trace or cfg.kl_in == "advantages"
    for name, array in _NEEDED_ARRAYS.items():
        # A preset's trainer that always takes the ratio against the sampler records that as old_logps.
        has_stand_in = name == "use_sampler_logps" and name not in flags and "old_logps" in trace
        if getattr(cfg, name) and reaches_a_result and array not in trace and not has_stand_in:
            raise UserError(
                f"the objective has --{name} {getattr(cfg, name)}, which needs the array {array}. "
                "Record that, or turn the option off."
            )
    return Request(cfg, flags, getattr(torch, precision or "float64"), accepted)


def make_step(trace: Trace, request: Request) -> Step:
    """Where the request leaves the reference open, it is the one that comes closest to the trace."""
    reference = slots_of(request.cfg)
    step = Step(trace, reference, request.cfg.max_completion_length, request.precision)

    allowed = [reference | {"normalizer": name} for name in _allowed_normalizers(trace, request, reference)]
    if request.allows_either_side_of_the_filter and step.is_tied.any():
        allowed += [slots | {"drop_tied_groups": False} for slots in allowed]
    stage = "logps_grad" if "logps_grad" in trace else "loss"
    if stage not in trace or len(allowed) == 1:
        return step

    def distance(slots: Slots) -> float:
        return float((step.expected(slots, stage).value - step.actual(stage)).norm())

    return step.but(reference=min(allowed, key=distance))


def _allowed_normalizers(trace: Trace, request: Request, reference: Slots) -> list[str]:
    """A micro-batch size is no part of a trainer's objective. If none is given, the trace's own counts."""
    names = [reference["normalizer"]]
    if request.cfg.normalizer_in_use != "micro_batch" or "per_device_train_batch_size" in request.flags:
        return names
    if "micro_batch" in trace:
        names = ["micro_batch_ids", "micro_batch_rows", *names]
    if request.cfg.like:
        names += [name for name in formulas.normalizers(trace) if name.startswith("micro_batch ")]
    return names
