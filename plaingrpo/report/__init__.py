"""Runs as one HTML page that needs no network."""

from plaingrpo.report.comparison import compare_runs
from plaingrpo.report.one_run import write_report

__all__ = ["compare_runs", "write_report"]
