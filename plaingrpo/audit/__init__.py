"""Check any GRPO trainer against this one, and name its bug: `python -m plaingrpo.audit --help`."""

from plaingrpo.audit._cases import assert_matches, load_cases
from plaingrpo.audit._check import Verdict, check
from plaingrpo.audit._export import export

__all__ = ["Verdict", "assert_matches", "check", "export", "load_cases"]
