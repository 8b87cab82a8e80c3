"""What an audit returns, and how the outcomes of its comparisons add up to that."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from plaingrpo.audit.catalogue import BUG, CONVENTION, VALUE

_WORST_FIRST = (BUG, CONVENTION, VALUE)


@dataclass(frozen=True)
class Finding:
    """One way in which a trainer differs from the reference."""

    id: str  # stable, for --accept
    kind: str  # "bug", "convention", or "value" if only the logged loss changes
    text: str
    size: float  # how much the result would change without it, as a share of the result
    whose: str = ""  # the convention it is

    def __str__(self) -> str:
        whose = f" ({self.whose})" if self.whose else ""
        return f"{self.kind} [{self.id}], size {self.size:.2g}: {self.text}{whose}"


@dataclass
class Verdict:
    """What `check` or `probe` found. Printing it gives the report."""

    stage: str | None = None  # the first array that differs, in a way that was not accepted
    causes: list[str] = field(default_factory=list)  # each reproduces a stage's numbers
    warnings: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # bugs first; the accepted ones too
    explained: bool = True  # the findings reproduce every number
    accepted: list[str] = field(default_factory=list, repr=False)  # the ids of findings that pass

    @property
    def ok(self) -> bool:
        return self.stage is None

    def __str__(self) -> str:
        if self.stage:
            lines = [f"The trace first differs at {self.stage}."]
        elif self.findings:
            lines = ["The trace agrees with the reference. All findings are accepted."]
        else:
            lines = ["The trace agrees with the reference."]
        lines += self.details
        if self.findings and self.explained:
            lines.append("These findings reproduce every number:")
        elif self.findings:
            lines.append("These findings explain a part only:")
        for finding in self.findings:
            lines.append(f"  accepted {finding}" if finding.id in self.accepted else f"  {finding}")
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(lines)


@dataclass(frozen=True)
class Outcome:
    """What came of one look at a stage. With no finding and nothing unexplained, the stage agrees."""

    stage: str
    details: Sequence[str] = ()  # lines of the report
    findings: Sequence[Finding] = ()
    causes: Sequence[str] = ()  # every explanation that fits; the findings are those of one
    explained: bool = True

    @property
    def agrees(self) -> bool:
        return self.explained and not self.findings


def differs(stage: str, finding: Finding, how: str) -> Outcome:
    """A stage that differs for one known reason. `how` says where or when."""
    return Outcome(stage, [f"{stage}: {how}"], [finding], [finding.text])


def conclude(outcomes: list[Outcome], accepted: list[str], warnings: list[str]) -> Verdict:
    verdict = Verdict(warnings=warnings, accepted=accepted)
    differing = {outcome.stage for outcome in outcomes if not outcome.agrees}
    for outcome in outcomes:
        if outcome.agrees and outcome.stage in differing:  # it failed another look, which is what counts
            continue
        verdict.details += outcome.details
        verdict.findings += outcome.findings
        verdict.causes += outcome.causes
        verdict.explained = verdict.explained and outcome.explained
        passes = outcome.explained and all(finding.id in accepted for finding in outcome.findings)
        if verdict.ok and not passes:
            verdict.stage = outcome.stage
    verdict.findings.sort(key=lambda finding: (_WORST_FIRST.index(finding.kind), -finding.size))
    return verdict
