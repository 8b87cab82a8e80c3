"""Audits a function. One call gives its objective, and further calls try the cases where trainers slip."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.audit import cautions, words
from plaingrpo.audit import probe_inputs as cases
from plaingrpo.audit.catalogue import BUG, CONVENTION, Slots, part_of
from plaingrpo.audit.compare import UNEXPLAINED, compare_results
from plaingrpo.audit.figures import share
from plaingrpo.audit.plain_bugs import tied_group_gives_nan
from plaingrpo.audit.request import Request, make_step, read_request
from plaingrpo.audit.step import Step
from plaingrpo.audit.trace import Trace, first_nan, not_finite, read_trace
from plaingrpo.audit.verdict import Finding, Outcome, Verdict, conclude, differs
from plaingrpo.console import excerpt

_Function = Callable[[dict[str, Tensor]], Mapping[str, Any] | None]

_NOTICEABLE_ADVANTAGE = 0.01  # in a tied group, as a share of the mean size of all
_NOTICEABLE_COUPLING = 1e-4  # as a share of the gradient
_MOVED_COMPLETION = 1


def probe(step: _Function, **options: Any) -> Verdict:
    """Call `step` on inputs of our own, and report its objective. `options` are those of `check`.

    `step` gets a dict of tensors under a trace's names, and returns a dict with `advantages`, `loss` or both.
    It may call `backward` itself.
    """
    precision = options.pop("precision", None)
    accept = options.pop("accept", ())
    if options.pop("stop_id", None) not in (None, (), []) or options.get("model"):
        raise UserError("probe has no token ids, so model and stop_id do not apply: give them to check")
    given = cases.inputs()
    return _Probe(step, read_request(given, precision, accept, options)).verdict(given)


def call(function: _Function, given: Trace) -> dict[str, Tensor]:
    """The function's results on copies of these inputs, with the gradient of its loss."""
    copies = {name: x.clone() for name, x in given.items()}
    logps = copies["logps"].requires_grad_()
    with torch.enable_grad():
        returned = function(copies)
    called_backward = logps.grad is not None
    results = {} if returned is None else returned
    is_valid = isinstance(results, Mapping) and results.keys() <= {"advantages", "loss"}
    if not is_valid or not (results or called_backward):
        raise UserError(
            f"step must return a dict with advantages, loss or both, not {excerpt(repr(returned))}"
        )

    arrays = {name: torch.as_tensor(x).detach().cpu() for name, x in results.items() if name != "loss"}
    if logps.grad is not None:
        arrays["logps_grad"] = logps.grad
    if "loss" not in results:
        return arrays
    loss = results["loss"]
    if called_backward and isinstance(loss, Real):
        loss = torch.tensor(float(loss), dtype=torch.float64)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UserError(f"the loss must be a tensor with one number, not {excerpt(repr(loss))}")
    arrays["loss"] = loss.detach().cpu()
    if not called_backward and loss.requires_grad:
        [arrays["logps_grad"]] = torch.autograd.grad(loss, logps, materialize_grads=True)
    elif not called_backward:  # so nothing would be trained
        arrays["logps_grad"] = torch.zeros_like(logps)
    return arrays


class _Probe:
    """Collects outcomes and warnings over the calls of one function."""

    def __init__(self, function: _Function, request: Request) -> None:
        self._function = function
        self._request = request
        self._outcomes: list[Outcome] = []
        self._warnings: list[str] = []

    def verdict(self, given: Trace) -> Verdict:
        trace = self._trace(given)
        stage_with_nan = first_nan(trace)
        if stage_with_nan:  # perhaps from the tied group, and then the rest can be checked without one
            given = cases.inputs(tie=None)
            untied = self._trace(given)
            if first_nan(untied):
                return self._verdict_on_nan(untied)
            self._outcomes.append(tied_group_gives_nan(stage_with_nan, trace["rewards"], cases.IN_LAST_GROUP))
            trace = untied

        step = make_step(trace, self._request)
        objective = self._find_objective(step, given)
        if not stage_with_nan:
            self._try_other_ties(step, objective)
        objective = self._try_lone_group(step, objective, given)
        self._try_coupling(step, given)

        warnings = [
            *cautions.of_the_objective(step, self._request, objective),
            *cautions.of_a_weak_trace(step, objective),
            *self._warnings,
        ]
        verdict = conclude(self._outcomes, self._request.accepted, warnings)
        if verdict.explained:
            verdict.details += ["The step computes:", *words.formula(objective, "logps_grad" in trace)]
        return verdict

    def _trace(self, given: Trace) -> Trace:
        """The inputs and the function's results. It also gets our advantages, in case it computes none."""
        ours = make_step(read_trace(given)[0], self._request)
        advantages = ours.advantages(ours.reference).value.float()
        results = call(self._function, given | {"advantages": advantages})
        return read_trace(given | results)[0]

    def _further_trace(self, given: Trace, case: str) -> Trace | None:
        """The same for a case that many trainers never meet, and so may refuse."""
        try:
            return self._trace(given)
        except Exception as error:
            self._warnings.append(f"{case} is not tested, since the step raised {excerpt(repr(error), 120)}")
            return None

    def _verdict_on_nan(self, trace: Trace) -> Verdict:
        stage = first_nan(trace) or "loss"
        text = "finite inputs give NaN or infinity: is there a log of a log-prob, or a division by 0?"
        finding = Finding("result=nan", BUG, text, 1.0)
        outcome = Outcome(stage, [f"{stage}: not finite"], [finding], explained=False)
        return conclude([outcome], self._request.accepted, self._warnings)

    def _find_objective(self, step: Step, given: Trace) -> Slots:
        """On one shape, a divisor that is the padded width looks like a constant. So we look at two."""
        other = None
        if "logps_grad" in step.trace:
            trace = self._further_trace(cases.reshaped(given), "another padded width")
            if trace and not first_nan(trace):
                other = step.but(trace=trace)
        gradient = ["logps_grad"]
        if other and step.agrees(step.reference, gradient) and not other.agrees(step.reference, gradient):
            comparison = compare_results(other, self._request, reshaped=step)  # only that one shows it
        else:
            comparison = compare_results(step, self._request, reshaped=other)
        self._outcomes += comparison.outcomes
        return comparison.objective

    def _try_other_ties(self, step: Step, objective: Slots) -> None:
        stage = _first_result(step)
        for tie in (0.0, cases.ROUNDED_TIE):
            trace = self._further_trace(cases.inputs(tie), f"a group whose rewards all equal {tie:g}")
            if not trace:
                continue
            stage_with_nan = first_nan(trace)
            if stage_with_nan:
                self._outcomes.append(
                    tied_group_gives_nan(stage_with_nan, trace["rewards"], cases.IN_LAST_GROUP)
                )
                return
            if tie != cases.ROUNDED_TIE or not step.agrees(objective, [stage]):
                continue
            moved = (trace[stage] - step.trace[stage])[cases.IN_LAST_GROUP].abs().max()
            is_noticeable = moved > _NOTICEABLE_ADVANTAGE * step.trace[stage].abs().mean()
            if is_noticeable and not step.but(trace=trace).agrees(objective, [stage]):
                effect = f"an advantage of {moved:.2g}" if stage == "advantages" else "a gradient"
                self._warnings.append(
                    f"a tied group of eight rewards of {tie} gets {effect}: their mean has a rounding error, "
                    "which a tiny epsilon magnifies. Set the advantages to 0 where a group's rewards are all "
                    "equal, or use an epsilon of 1e-4."
                )

    def _try_lone_group(self, step: Step, objective: Slots, given: Trace) -> Slots:
        """Returns the objective, with what it does to a group of one."""
        stage = _first_result(step)
        trace = self._further_trace(cases.with_lone_group(given), "a group of one")
        if not trace:
            return objective
        how = "differs with a group of one"
        if not_finite(trace, stage).any():
            finding = Finding("lone_group=nan", BUG, "a group of one gives NaN", 1.0)
            self._outcomes.append(differs(stage, finding, how))
            return objective
        if torch.equal(trace[stage], step.trace[stage]):
            self._warnings.append("the step does not read `group`, so a group of one is not tested.")
            return objective

        lone = step.but(trace=trace)
        if not step.agrees(objective, [stage]) or lone.agrees(objective, [stage]):
            return objective
        with_reward = objective | {"lone_group": "reward"}
        if not lone.agrees(with_reward, [stage]):
            self._outcomes.append(Outcome(stage, [f"{stage}: {how}", UNEXPLAINED], explained=False))
            return objective
        part = part_of("lone_group", "reward")
        size = share(trace[stage] - step.trace[stage], step.trace[stage])
        finding = Finding("lone_group=reward", CONVENTION, part.text, size, part.whose)
        self._outcomes.append(differs(stage, finding, how))
        return with_reward

    def _try_coupling(self, step: Step, given: Trace) -> None:
        """One completion's log-probs must not change the gradient of another."""
        found = [finding.id for outcome in self._outcomes for finding in outcome.findings]
        if "logps_grad" not in step.trace or "rows=pooled" in found:
            return
        trace = self._further_trace(cases.with_one_moved(given, _MOVED_COMPLETION), "a second set of logps")
        if not trace:
            return
        change = trace["logps_grad"] - step.trace["logps_grad"]
        change[_MOVED_COMPLETION] = 0
        size = share(change, step.trace["logps_grad"])
        if change.any() and size > _NOTICEABLE_COUPLING:
            text = "one completion's log-probs change other completions' gradients"
            finding = Finding("rows=coupled", BUG, text, size)
            self._outcomes.append(differs("logps_grad", finding, "differs when another completion moves"))


def _first_result(step: Step) -> str:
    """The stage at which a fault in the advantages first shows."""
    return "advantages" if "advantages" in step.trace else "logps_grad"
