"""The parser of flags that all our commands share."""

import argparse
import re
import sys
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NoReturn

from plaingrpo import UserError, Values, console
from plaingrpo.config import Config
from plaingrpo.config.checking import from_text, unknown_option
from plaingrpo.config.options import Option, declared

COMMANDS = {
    "audit": "check another GRPO trainer against this one",
    "diff": "find the update at which two runs part",
    "export": "write a checkpoint as a model folder",
    "generate": "talk to a model or a run",
    "report": "write a run's report, or compare several",
}
_PLACEHOLDERS = {bool: "BOOL", int: "INT", float: "FLOAT", str: "TEXT", dict: "JSON"}


class Parser(argparse.ArgumentParser):
    """The parser of all our commands. --a-b is --a_b, and a mistake is a UserError."""

    config: type = Config

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # argparse would take -1e-3 for a flag

    def error(self, message: str) -> NoReturn:
        raise UserError(message)

    def add_options(self, names: Collection[str]) -> None:
        """Flags for these fields of the config, grouped by topic. The config checks their values."""
        groups = {}
        for name, option in declared(self.config).items():
            if name in names:
                if option.topic not in groups:
                    groups[option.topic] = self.add_argument_group(option.topic)
                add_option(groups[option.topic], name, option)

    def flags(self, argv: Sequence[str] | None = None, keep_unknown: bool = False) -> Values:
        """The flags' values by name. A flag that was never added is refused, unless you keep those."""
        words = [_with_underscores(word) for word in (sys.argv[1:] if argv is None else argv)]
        unknown = self._add_unknown_flags(words) if keep_unknown else []
        if any(action.nargs in ("*", "+") for action in self._get_positional_actions()):
            namespace, rest = self.parse_known_intermixed_args(words)  # so that flags may stand among them
        else:
            namespace, rest = self.parse_known_args(words)
        if rest:
            raise self._refusal(rest[0])

        flags = vars(namespace)
        for name in unknown:
            flags[name] = _as_in_a_recipe(flags[name])
        return flags

    def _add_unknown_flags(self, words: list[str]) -> list[str]:
        added = []
        for name in filter(None, map(_flag_name, words)):
            if f"--{name}" not in self._option_string_actions:
                self.add_argument(f"--{name}", nargs="*", help=argparse.SUPPRESS)
                added.append(name)
        return added

    def _refusal(self, word: str) -> UserError:
        name = _flag_name(word)
        if name in declared(self.config):
            return UserError(f"--{name} does not apply to this command: --help lists the options that do")
        if name:
            return unknown_option(name, self.config)
        return UserError(
            f"{console.excerpt(repr(word))} belongs to no flag: --help lists the options, and the commands "
            f"of plaingrpo ({', '.join(COMMANDS)}), which come first"
        )


def add_option(group: Any, name: str, option: Option) -> None:
    text = option.help
    if option.default is not None:
        text += f" (default: {str(option.default).lower()})"
    shape: Values = {}
    if option.is_list:
        shape = {"nargs": "+", "action": "extend"}
    elif option.kind is bool:
        shape = {"nargs": "?", "const": True}
    group.add_argument(
        f"--{name}",
        type=partial(_read_word, name, option),
        default=argparse.SUPPRESS,
        metavar="|".join(map(str, option.choices)) or _PLACEHOLDERS[option.kind],
        help=text.replace("%", "%%"),
        **shape,
    )


def _read_word(name: str, option: Option, word: str) -> Any:
    try:
        return from_text(name, option, word)
    except UserError as error:  # argparse would hide the message of any other ValueError
        raise argparse.ArgumentError(None, str(error)) from error


def _flag_name(word: str) -> str | None:
    """None for a value, even one such as "--a b"."""
    match = re.fullmatch(r"--([^\W\d_][^ =]*)(=.*)?", word, re.DOTALL)
    return match[1] if match else None


def _with_underscores(word: str) -> str:
    name = _flag_name(word)
    return word.replace(name, name.replace("-", "_"), 1) if name else word


def _as_in_a_recipe(words: list[str]) -> Any:
    """The words after a flag of unknown type. A flag with none is a switch."""
    if not words:
        return True
    return words[0] if len(words) == 1 else words
