"""Runs as one HTML page that needs no network: `plaingrpo report RUN [RUN ... --output FILE]`."""

from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.console import say
from plaingrpo.report.comparison import compare_runs
from plaingrpo.report.one_run import write_report


def main() -> None:
    parser = Parser(prog="plaingrpo report", description="Report on a run, or compare several.")
    parser.add_argument("folders", nargs="+", metavar="RUN", help="a run's --output_dir")
    parser.add_argument("--output", metavar="FILE", help="for a comparison (default: comparison.html)")
    flags = parser.flags()
    if flags["output"] or len(flags["folders"]) > 1:
        page = compare_runs(flags["folders"], flags["output"] or "comparison.html")
    else:
        page = write_report(flags["folders"][0])
    say(str(page))


if __name__ == "__main__":
    with exit_status():
        main()
