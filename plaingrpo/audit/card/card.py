"""Runs the scenarios, and says which of them pass."""

from collections.abc import Callable, Collection
from typing import Any

from plaingrpo import UserError
from plaingrpo.audit.card.following import Train, follow
from plaingrpo.audit.card.objective import Objective, bug
from plaingrpo.audit.card.scenarios import PLAIN, SCENARIOS, SINGLY, make_model
from plaingrpo.audit.card.watching import Watcher
from plaingrpo.audit.catalogue import BUG
from plaingrpo.audit.verdict import Finding

_UNNAMED = "logps=unnamed"


def scorecard(train: Train, **options: Any) -> "Card":
    """Call `train(job)` once for each scenario. The options are those of `Card`."""
    card = Card(train, **options)
    for name in SCENARIOS:
        card.run(name)
    return card


def scorecard_tests(train: Train, **options: Any) -> Callable[[str], None]:
    """The scorecard as a test function for pytest, with one case for each scenario."""
    import pytest

    card = Card(train, **options)

    @pytest.mark.parametrize("scenario", SCENARIOS)
    def test(scenario: str) -> None:
        for name in SCENARIOS:  # the first update that is explained is the one that all others are held to
            if not card.objective.first:
                card.run(name)
        if card.failures(scenario) or not card.objective.first:
            pytest.fail(str(card), pytrace=False)
        if scenario in card.skipped:
            pytest.skip(card.skipped[scenario])

    return test


class Card:
    """What `scorecard` found, which prints as a table. Bugs fail, and so do conventions under flags."""

    def __init__(
        self, train: Train, architecture: str = "llama", accept: Collection[str] = (), **flags: Any
    ) -> None:
        if architecture not in ("llama", "qwen2"):
            raise UserError(f"architecture must be llama or qwen2, not {architecture!r}")
        self._train = train
        self._architecture = architecture
        self._accepted = [accept] if isinstance(accept, str) else accept
        self._found: dict[str, dict[str, Finding]] = {}  # by scenario and id
        self._has_logs = False
        self.objective = Objective(flags)
        self.skipped: dict[str, str] = {}  # with the reason

    def run(self, name: str) -> dict[str, Finding]:
        """What a scenario shows by itself. It runs only the first time."""
        if name not in self._found:
            watcher = Watcher(SCENARIOS[name], make_model(SCENARIOS[name], self._architecture))
            try:
                findings, records = follow(self._train, watcher, self.objective)
                self._has_logs |= bool(records)
            except NotImplementedError as error:
                findings = []
                self.skipped[name] = str(error)
            self._found[name] = {x.id: x for x in findings}
        return self._found[name]

    def findings_of(self, name: str) -> list[Finding]:
        """A scenario's findings. One that has no name may get one from the scenarios that lack it."""
        plain = self.run(PLAIN)
        blames = {old: new for old, new in SCENARIOS[name].blames.items() if old not in plain}
        if _UNNAMED in plain and _UNNAMED not in self.run(SINGLY) and SINGLY not in self.skipped:
            blames[_UNNAMED] = "logps=leakage"
        return [bug(blames[x.id]) if x.id in blames else x for x in self.run(name).values()]

    def failures(self, name: str) -> list[Finding]:
        unexpected = [x for x in self.findings_of(name) if x.id not in self._accepted]
        return [x for x in unexpected if x.kind == BUG or self.objective.flags]

    @property
    def findings(self) -> list[Finding]:
        """Each once, bugs first. The accepted ones are among them."""
        by_id = {x.id: x for name in list(self._found) for x in self.findings_of(name)}
        return sorted(by_id.values(), key=lambda x: x.kind != BUG)

    @property
    def ok(self) -> bool:
        return bool(self.objective.first) and not any(map(self.failures, list(self._found)))

    def __repr__(self) -> str:
        notes = [f"  accepted {x}" if x.id in self._accepted else f"  {x}" for x in self.findings]
        if not self.objective.first:
            notes.append("No update's gradient was explained in full, so the card cannot pass.")
        if self.objective.as_flags():
            notes.append(f"Its conventions, as flags: {self.objective.as_flags()}")
        if not self._has_logs:
            notes.append("The logs were not checked, since `train` returned no list of records.")
        return "\n".join([*map(self._row, self._found), *notes])

    def _row(self, name: str) -> str:
        if name in self.skipped:
            return f"{name:22}skipped  {self.skipped[name]}"
        result = "FAILS" if self.failures(name) else "passes"
        return f"{name:22}{result:9}{', '.join(sorted({x.id for x in self.findings_of(name)}))}".rstrip()
