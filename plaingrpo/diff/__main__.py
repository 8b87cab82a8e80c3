"""The command `plaingrpo diff`."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from plaingrpo import UserError
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.console import say
from plaingrpo.run_folder.json_values import finite

_DESCRIPTION = """\
Find the first update at which two runs differ, and the first stage within it.
Exits 0 if they agree, 1 if they do not, and 2 if they cannot be compared.
"""
_RUN = "a run folder; another trainer's needs only a metrics.jsonl"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = Parser(prog="plaingrpo diff", description=_DESCRIPTION)
    parser.add_argument("first", metavar="RUN", help=_RUN)
    parser.add_argument("second", metavar="RUN", help="the one to compare it with")
    parser.add_argument(
        "--tolerance", type=float, metavar="X", help="the largest relative gap; else it follows the precision"
    )
    parser.add_argument("--json", action="store_true", help="print ok, step, stage and the rest as JSON")
    flags = parser.flags(argv)
    if flags["tolerance"] is not None and not 0 <= flags["tolerance"] < math.inf:
        raise UserError(f"--tolerance must be a number from 0 up, such as 1e-6, not {flags['tolerance']}")

    # Only now, so that --help does not wait for torch.
    from plaingrpo.diff.run import Run
    from plaingrpo.diff.verdict import as_json, as_text, compare

    first = Run(Path(flags["first"]).expanduser())
    second = Run(Path(flags["second"]).expanduser())
    comparison = compare(first, second, flags["tolerance"])
    say(json.dumps(finite(as_json(comparison))) if flags["json"] else as_text(comparison))
    return 1 if comparison.difference else 0


if __name__ == "__main__":
    with exit_status():
        raise SystemExit(main())
