"""The command `plaingrpo audit`, which is also `python -m plaingrpo.audit`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from plaingrpo import Values
from plaingrpo.audit.checking import check
from plaingrpo.audit.exporting import RUNS, export
from plaingrpo.audit.probe_inputs import ROUNDED_TIE, inputs, sample_trace
from plaingrpo.audit.request import FLAGS, PRECISIONS
from plaingrpo.audit.trace import write_trace
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.console import say, write

_NEW_FILE = "a new .safetensors or .npz file"


def _parser() -> Parser:
    parser = Parser(prog="plaingrpo audit", description="Check a GRPO trainer against this one.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, about: str, argument: str, of_argument: str) -> Parser:
        command = commands.add_parser(name, help=about, description=about)
        command.add_argument("path", metavar=argument, help=of_argument)
        return command

    about = "Check one optimizer step. Exits 0 if it agrees, 1 if not, and 2 if it cannot be checked."
    checking = add_command("check", about, "TRACE", "a .safetensors or .npz file")
    checking.add_argument(
        "--json", action="store_true", help="print ok, stage, causes, explained and findings"
    )
    checking.add_argument(
        "--accept", nargs="+", action="extend", default=[], metavar="ID", help="findings that pass"
    )
    checking.add_argument(
        "--stop_id", nargs="+", type=int, default=[], metavar="ID", help="to check the mask against"
    )
    checking.add_argument(
        "--precision",
        choices=PRECISIONS,
        help="what the trainer computed in, if that is coarser than the arrays' dtype",
    )
    checking.add_options(FLAGS)

    add_command("sample", "Write a trace with a bug in it, to try `check` on.", "FILE", _NEW_FILE)
    add_command("probe", "Write the probe's inputs, for a trainer in another process.", "FILE", _NEW_FILE)
    add_command("export", "Write the golden cases and runs.", "FOLDER", "a new folder")
    return parser


def _check(path: Path, flags: Values) -> bool:
    """Prints the verdict, and returns whether the trace passes."""
    as_json = flags.pop("json")
    verdict = check(path, **flags)
    if not as_json:
        say(str(verdict))
        return verdict.ok
    summary = {name: getattr(verdict, name) for name in ("ok", "stage", "causes", "explained")}
    summary["findings"] = [asdict(finding) for finding in verdict.findings]
    say(json.dumps(summary))
    for warning in verdict.warnings:
        write(f"Warning: {warning}", sys.stderr)
    return verdict.ok


def main(argv: Sequence[str] | None = None) -> None:
    with exit_status():
        flags = _parser().flags(argv)
        command = flags.pop("command")
        path = Path(flags.pop("path"))
        if command == "sample":
            write_trace(sample_trace(), path)
            say(f"Wrote {path}: one step of a trainer that has a bug. `check` it.")
        elif command == "probe":
            write_trace(inputs(ROUNDED_TIE), path)
            say(f"Wrote {path}. Add your advantages, loss and logps_grad, and `check` it.")
        elif command == "export":
            cases = export(path)
            say(f"Wrote {len(cases)} cases and {len(RUNS)} runs to {path}. See its README.md.")
        elif not _check(path, flags):
            raise SystemExit(1)


if __name__ == "__main__":
    main()
