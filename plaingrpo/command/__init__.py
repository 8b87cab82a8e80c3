"""From the command line to a Config, and from an error to an exit status. Nothing here needs torch."""

from plaingrpo.command._exit import exit_status
from plaingrpo.command._parser import COMMANDS as COMMANDS
from plaingrpo.command._parser import Parser as Parser
from plaingrpo.command._training import read_flags
from plaingrpo.command._training import started_as as started_as

__all__ = ["exit_status", "read_flags"]
