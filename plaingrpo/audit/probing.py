"""Audits a function. One call gives its objective, and further calls try the cases where trainers slip."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from plaingrpo import Tensors, UserError
from plaingrpo.audit import cautions, words
from plaingrpo.audit import probe_inputs as cases
from plaingrpo.audit.catalogue import BUG, Slots
from plaingrpo.audit.compare import UNEXPLAINED, compare_results
from plaingrpo.audit.plain_bugs import padding_outcomes, tied_group_gives_nan
from plaingrpo.audit.request import Request, make_step, read_request
from plaingrpo.audit.search_space import choices
from plaingrpo.audit.trace import Trace, first_nan, read_trace
from plaingrpo.audit.verdict import Finding, Outcome, Verdict, conclude, differs
from plaingrpo.console import excerpt

_Function = Callable[[Tensors], Mapping[str, Any] | None]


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


def call(function: _Function, given: Trace) -> Tensors:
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
        if first_nan(trace):  # perhaps from the tied group, and then the rest can be checked without one
            given = cases.inputs(tie=None)
            trace = self._trace(given)
        stage = first_nan(trace)
        if stage:
            text = "finite inputs give NaN or infinity: is there a log of a log-prob, or a division by 0?"
            finding = Finding("result=nan", BUG, text, 1.0)
            return conclude([Outcome(stage, [f"{stage}: not finite"], [finding], explained=False)], [], [])

        self._step = make_step(trace, self._request)
        self._stage = "advantages" if "advantages" in trace else "logps_grad"  # where a wrong advantage shows
        self._objective = self._find_objective(given)
        self._try_ties()
        self._try_lone_group(given)
        self._try_unscored(given)

        warnings = [*cautions.of_the_objective(self._step, self._request, self._objective), *self._warnings]
        return conclude(self._outcomes, self._request.accepted, warnings)

    def _trace(self, given: Trace) -> Trace:
        """The inputs and the function's results. It also gets our advantages, in case it computes none."""
        ours = make_step(read_trace(given)[0], self._request)
        advantages = ours.advantages(ours.reference).value.float()
        results = call(self._function, given | {"advantages": advantages})
        return read_trace(given | results)[0]

    def _further_trace(self, given: Trace, case: str, may_refuse: bool = False) -> Trace | None:
        """The same, or None if the function raises. That is a bug, unless it may refuse the case."""
        try:
            return self._trace(given)
        except Exception as error:
            text = f"the step raised {excerpt(repr(error), 120)}"
        if may_refuse:
            self._warnings.append(f"{case} is not tested, since {text}")
        else:
            self._add_bug("result=error", f"on {case}, {text}", case)
        return None

    def _add_bug(self, name: str, text: str, case: str) -> None:
        self._outcomes.append(differs(self._stage, Finding(name, BUG, text, 1.0), f"differs with {case}"))

    def _find_objective(self, given: Trace) -> Slots:
        """On one shape, a divisor that is the padded width looks like a constant. So we look at two."""
        step = self._step
        other = None
        if "logps_grad" in step.trace:
            trace = self._further_trace(cases.reshaped(given), "another padded width", may_refuse=True)
            if trace and not first_nan(trace):
                other = step.but(trace=trace)
        gradient = ["logps_grad"]
        if other and step.agrees(step.reference, gradient) and not other.agrees(step.reference, gradient):
            comparison = compare_results(other, self._request, reshaped=step)  # only that one shows it
        else:
            comparison = compare_results(step, self._request, reshaped=other)
        self._outcomes += comparison.outcomes + padding_outcomes(step, comparison.objective)
        return comparison.objective

    def _departs(self, trace: Trace) -> bool:
        """Whether the objective, which gave the results on the usual inputs, fails on these."""
        return self._fits(self._step.trace) and not self._fits(trace)

    def _fits(self, trace: Trace) -> bool:
        return self._step.but(trace=trace).agrees(self._objective, [self._stage])

    def _compare(self, trace: Trace, case: str, moves: list[Slots]) -> None:
        """If the function departs from its objective on a case, one of the moves may name that."""
        if not self._departs(trace):
            return
        step = self._step.but(trace=trace, reference=self._objective)
        how = f"differs with {case}"
        for move in moves:
            if step.agrees(self._objective | move, [self._stage]):
                self._objective = self._objective | move
                [finding] = words.findings(step, self._objective, [self._stage])
                self._outcomes.append(differs(self._stage, finding, how))
                return
        self._outcomes.append(Outcome(self._stage, [f"{self._stage}: {how}", UNEXPLAINED], explained=False))

    def _try_ties(self) -> None:
        """Every trainer meets groups that are all right, all wrong, or all partly right."""
        for tie in (1.0, 0.0, cases.ROUNDED_TIE):
            case = f"a group whose rewards all equal {tie:g}"
            trace = self._further_trace(cases.inputs(tie), case)
            if not trace:
                return
            stage = first_nan(trace)
            if stage:
                self._outcomes.append(tied_group_gives_nan(stage, trace["rewards"], cases.IN_LAST_GROUP))
                return
            if tie != cases.ROUNDED_TIE:
                self._compare(trace, case, [])
            elif self._departs(trace):
                self._warnings.append(
                    f"a tied group of eight rewards of {tie} gets an advantage: their mean has a rounding "
                    "error, which a tiny epsilon magnifies. Set the advantages to 0 where a group's rewards "
                    "are all equal, or use an epsilon of 1e-4."
                )

    def _try_lone_group(self, given: Trace) -> None:
        case = "a group of one"
        trace = self._further_trace(cases.with_lone_group(given), case, may_refuse=True)
        if not trace:
            return
        if first_nan(trace):
            self._add_bug("lone_group=nan", f"{case} gives NaN", case)
        elif torch.equal(trace[self._stage], self._step.trace[self._stage]):
            self._warnings.append(f"the step does not read `group`, so {case} is not tested.")
        else:
            self._compare(trace, case, choices("lone_group"))

    def _try_unscored(self, given: Trace) -> None:
        """A trainer whose rewards are never None may give up the group. It may not make up a reward."""
        case = "an unscored completion"
        trace = self._further_trace(cases.with_unscored(given, 1), case, may_refuse=True)
        if not trace:
            return
        if first_nan(trace) or self._fits(cases.with_unscored(trace, cases.GROUP_SIZE)):
            self._warnings.append(f"{case} spoils its whole group, so no reward may be None.")
        else:
            self._compare(trace, case, choices("unscored"))
