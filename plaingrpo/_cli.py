"""The command line: flags, help and exit statuses. Nothing here imports torch until the flags are good."""

import argparse
import json
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from plaingrpo import UserError, __version__
from plaingrpo._console import exit_status
from plaingrpo._options import Option, declared, refuse, resolve

_DESCRIPTION = """\
GRPO in pure PyTorch.

examples:
  python grpo.py                      learn to sort digits, offline
  python grpo.py --explain            follow one step with its real numbers
  python grpo.py --task addition      improve SmolLM2-135M at sums
  python grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --train_file data.csv --reward my.py:score
  python grpo.py --resume --output_dir runs/mine

Once installed, `plaingrpo` is the same program. --a_b and --a-b both work, and
a switch takes --flag, --flag true or --flag false. With no data, the task is
sort. A task's recipe replaces the defaults shown here, and flags override it.
"""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def add_options(self, names: Collection[str]) -> None:
        """Flags for these fields of Config, grouped by topic."""
        groups: dict[str, Any] = {}
        for name, option in declared().items():
            if name not in names:
                continue
            if option.topic not in groups:
                groups[option.topic] = self.add_argument_group(option.topic)
            default = "" if option.default is None else f" (default: {str(option.default).lower()})"
            shape: dict[str, Any] = (
                {"nargs": "+", "action": "extend"} if option.kind.startswith("list") else {}
            )
            groups[option.topic].add_argument(
                f"--{name}",
                type=_converter(option),
                default=argparse.SUPPRESS,
                metavar="|".join(option.choices) or option.kind.removeprefix("list[").strip("]").upper()[:5],
                help=option.help.replace("%", "%%") + default,
                **({"nargs": "?", "const": True} if option.kind == "bool" else shape),
            )

    def flags(self, argv: Sequence[str] | None) -> dict[str, Any]:
        words = []
        for word in sys.argv[1:] if argv is None else argv:
            name, equals, value = word.partition("=")
            is_flag = name.startswith("--") and name[2:3].isalpha() and " " not in name
            words.append("--" + name[2:].replace("-", "_") + equals + value if is_flag else word)
        flags, rest = self.parse_known_args(words)
        if rest and not rest[0].startswith("--"):
            raise UserError(f"{rest[0]!r} belongs to no flag: --help lists the options")
        if rest and (name := rest[0][2:].partition("=")[0]) in declared():
            raise UserError(f"--{name} does not apply to this command: --help lists the options that do")
        if rest:
            raise refuse(name)
        return vars(flags)


def _converter(option: Option) -> Callable[[str], Any]:
    kind = option.kind.removeprefix("list[").removesuffix("]")
    readers: dict[str, tuple[Callable[[str], Any], str]] = {
        "bool": (lambda text: {"true": True, "false": False}[text.lower()], "true or false"),
        "int": (int, "a whole number"),
        "float": (float, "a number"),
        "str": (str, "text"),
    }
    read, expected = readers.get(kind, (json.loads, "a JSON object"))

    def convert(text: str) -> Any:
        if kind != "str" and text.lower() == "none":
            return None
        try:
            return read(text)
        except (ValueError, KeyError):
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}") from None

    return convert


def parse(argv: Sequence[str] | None = None) -> dict[str, Any]:
    parser = Parser(prog="plaingrpo", usage="python grpo.py [options]", description=_DESCRIPTION)
    parser.add_argument("--version", action="version", version=f"plaingrpo {__version__}")
    parser.add_argument("--config", metavar="FILE", help="a run's config.json; flags override it")
    parser.add_options(declared())
    flags = parser.flags(argv)
    config = flags.pop("config")
    return resolve(flags, config, demo=True)


def run_command(argv: Sequence[str] | None = None) -> int:
    def command() -> None:
        options = parse(argv)
        from plaingrpo.grpo import Config, main

        main(Config(**options))

    return exit_status(command)
