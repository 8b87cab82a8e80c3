"""From the command line to a Config, and from an error to an exit status. Nothing here needs torch."""

from plaingrpo.command.exit import exit_status
from plaingrpo.command.training import read_flags

__all__ = ["exit_status", "read_flags"]
