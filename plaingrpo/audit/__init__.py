"""Check any GRPO trainer against this one, and name its bug: `plaingrpo audit --help`.

checking.py and probing.py are the two ways in. Both read a trace (trace.py), work out what its results
should be (step.py), and compare (compare.py). Where they differ, diagnose.py searches the known parts
(catalogue.py) for an objective that gives the trace's numbers. card/ makes traces of a whole trainer's run.
"""

from plaingrpo.audit.card.card import scorecard, scorecard_tests
from plaingrpo.audit.cases import assert_matches, load_cases
from plaingrpo.audit.checking import check
from plaingrpo.audit.exporting import export
from plaingrpo.audit.probing import probe
from plaingrpo.audit.verdict import Finding, Verdict

__all__ = [
    "Finding",
    "Verdict",
    "assert_matches",
    "check",
    "export",
    "load_cases",
    "probe",
    "scorecard",
    "scorecard_tests",
]
