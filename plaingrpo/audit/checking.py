"""Audits one recorded step. Start reading here, or at probing.py."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from plaingrpo import AnyPath, UserError
from plaingrpo.audit import cautions, plain_bugs
from plaingrpo.audit.compare import compare_results
from plaingrpo.audit.log_probs import model_outcomes
from plaingrpo.audit.request import make_step, read_request
from plaingrpo.audit.trace import RESULTS, read_trace, refuse_nan
from plaingrpo.audit.verdict import Verdict, conclude
from plaingrpo.console import excerpt


def check(
    trace: AnyPath | Mapping[str, Any],
    precision: str | None = None,
    accept: Iterable[str] = (),
    stop_id: int | Iterable[int] = (),
    **flags: Any,
) -> Verdict:
    """Check a trace, given as a file or as arrays, under the objective that the flags describe."""
    arrays, unknown_names = read_trace(trace)
    nan_from_ties = plain_bugs.nan_from_ties(arrays)
    if nan_from_ties:  # the other groups' results go unchecked, so accepting it must not pass them
        return conclude([replace(nan_from_ties, causes=(), explained=False)], [], [])
    refuse_nan(arrays, RESULTS)
    request = read_request(arrays, precision, accept, flags)
    stop_ids = [stop_id] if isinstance(stop_id, int) else list(stop_id)
    if not stop_ids and "stop_id" in arrays:
        stop_ids = arrays["stop_id"].tolist()
    step = make_step(arrays, request)

    outcomes = plain_bugs.misspelt_outcomes(arrays, unknown_names) + plain_bugs.sampler_outcomes(step)
    if request.cfg.model:
        outcomes += model_outcomes(step, request.cfg.model, request.cfg.temperature)
    if stop_ids:
        outcomes += plain_bugs.mask_outcomes(arrays, stop_ids)
    comparison = compare_results(step, request)
    outcomes += comparison.outcomes + plain_bugs.padding_outcomes(step, comparison.objective)
    if not (comparison.outcomes or request.cfg.model or stop_ids):
        names = excerpt(", ".join([*arrays, *unknown_names]), 300)
        raise UserError(
            "the trace has nothing to check: it needs rewards and advantages, a loss or logps_grad. "
            f"It has: {names}"
        )

    objective = comparison.objective
    warnings = [
        *cautions.of_the_objective(step, request, objective),
        *cautions.of_unchecked_arrays(step, request, unknown_names, bool(stop_ids)),
        *cautions.of_a_weak_trace(step, objective),
    ]
    found = {finding.id for outcome in outcomes for finding in outcome.findings}
    warnings += [f"{name} is accepted, but was not found." for name in request.accepted if name not in found]
    verdict = conclude(outcomes, request.accepted, warnings)
    A, _ = step.trained_on(step.reference)
    if verdict.ok and comparison.outcomes and not A.any():
        raise UserError("all advantages are 0, so any trainer would pass: record a step whose rewards differ")
    return verdict
