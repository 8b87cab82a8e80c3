"""Runs as one HTML page that needs no network."""

from plaingrpo.report._comparison import compare_runs
from plaingrpo.report._curves import Records as Records
from plaingrpo.report._curves import picture as picture
from plaingrpo.report._curves import series as series
from plaingrpo.report._curves import with_spread as with_spread
from plaingrpo.report._run import write_or_warn as write_or_warn
from plaingrpo.report._run import write_report

__all__ = ["compare_runs", "write_report"]
