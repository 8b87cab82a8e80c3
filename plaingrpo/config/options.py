"""What an option is: a field of Config, with a type, a help text and rules."""

import shlex
from collections.abc import Callable
from dataclasses import MISSING, Field, field, fields
from functools import cache
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from plaingrpo import UserError, Values

Limit = tuple[str, Callable[[Any], object]]  # in words, and as a test


class Option(NamedTuple):
    """What a field's type and its call of `option` declare."""

    default: Any
    kind: type  # bool, int, float, str or dict; for a list, of its items
    is_list: bool
    choices: tuple[Any, ...]
    optional: bool  # it may be None
    one_or_more: bool = False  # a list of one is kept as its item
    help: str = ""
    limit: Limit | None = None
    most: float | None = None  # no number may be larger
    free: bool = False
    needs: str | None = None
    serves: str | None = None
    topic: str = "Added options"


def option(default: Any, help: str, limit: Limit | None = None, **rules: Any) -> Any:
    """A field of Config, with its --help text and a limit such as ("above 0", lambda x: x > 0).

    `free=True` lets it change on --resume. `needs="beta"` refuses it while that other option is off, and
    `serves="beta"` only gives a note.
    """
    return field(default=default, metadata={"help": help, "limit": limit} | rules)


@cache
def declared(config: Any) -> dict[str, Option]:
    """The options of Config, or of a subclass."""
    hints = get_type_hints(config)
    options = [f for f in fields(config) if not f.name.startswith("_")]
    return {f.name: _describe(f, hints[f.name], _rules_of(config, f.name)) for f in options}


def _describe(f: Field[Any], hint: Any, rules: Values) -> Option:
    optional = NoneType in get_args(hint)
    forms = [form for form in get_args(hint) if form is not NoneType] if optional else [hint]
    hint = forms[-1]  # of `str | list[str] | None`, the list
    is_list = get_origin(hint) is list
    choices = get_args(hint) if get_origin(hint) is Literal else ()
    if choices:
        kind = type(choices[0])
    elif is_list:
        kind = get_args(hint)[0]
    else:
        kind = get_origin(hint) or hint

    default = f.default if f.default_factory is MISSING else f.default_factory()
    if default is MISSING or kind not in (bool, int, float, str, dict):
        raise UserError(f"{f.name} needs a default, and the type bool, int, float, str, list[…] or dict")
    return Option(default, kind, is_list, choices, optional, one_or_more=len(forms) > 1, **rules)


def _rules_of(config: type, name: str) -> Values:
    """A subclass that only changes a default keeps the option's help and rules."""
    for base in config.__mro__:
        version = getattr(base, "__dataclass_fields__", {}).get(name)
        if version and version.metadata:
            return dict(version.metadata)
    return {}


def defaults(config: type) -> Values:
    return {name: option.default for name, option in declared(config).items()}


def as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def as_flags(options: Values) -> str:
    """As on a command line."""
    words = []
    for name, value in options.items():
        words.append(f"--{name}")
        if isinstance(value, list):
            words += map(str, value)
        elif value is None or isinstance(value, bool):
            words.append(str(value).lower())
        else:
            words.append(str(value))
    return shlex.join(words)
