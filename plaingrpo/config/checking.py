"""Checks each option's value by itself: its type, its choices and its limit."""

import difflib
import os
import sys
from collections.abc import Iterable
from typing import Any

from plaingrpo import UserError, Values
from plaingrpo.config import trl
from plaingrpo.config.fields import Fields
from plaingrpo.config.options import Limit, Option, declared
from plaingrpo.config.reading import check_json, parse_json
from plaingrpo.console import excerpt

_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    dict: "a JSON object",
}
_LARGEST_INT = 2**63 - 1  # that PyTorch takes


def checked(config: type, options: Values, known_faults: Iterable[str] = ()) -> Values:
    """The options as Config keeps them, or one error that lists every fault.

    None means "not set". An option that cannot be None is then left out, so that a lower layer decides.
    """
    good = {}
    faults = list(known_faults)
    for name, value in options.items():
        option = declared(config).get(name)
        if option is None:
            faults.append(str(unknown_option(name, config)))
        elif value is not None or option.optional:
            try:
                good[name] = _checked(name, option, value)
            except UserError as error:
                faults.append(str(error))
    if len(faults) > 1:
        faults.insert(0, f"{len(faults)} options cannot be used:")
    if faults:
        raise UserError("\n  ".join(faults))
    return good


def unknown_option(name: str, config: type) -> UserError:
    name = excerpt(name)
    if name in trl.TABLE:
        hint = trl.TABLE[name].reason
    else:
        close = difflib.get_close_matches(name, declared(config), n=1, cutoff=0.8)
        hint = f"did you mean --{close[0]}?" if close else "--help lists the options"
    return UserError(f"--{name} is not an option of plaingrpo: {hint}")


def from_text(name: str, option: Option, text: str) -> Any:
    """A flag's word as the option's type. What is no such value stays text, for `checked` to refuse."""
    if option.kind is str:
        return text
    if text.lower() == "none":
        return None
    if option.kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    try:
        return parse_json(text) if option.kind is dict else option.kind(text)
    except UserError as error:
        raise UserError(f"--{name}: {error}") from error
    except ValueError:
        return text


def _checked(name: str, option: Option, value: Any) -> Any:
    if name == "scale_rewards":  # TRL's older spelling
        value = {"true": "group", "false": "none"}.get(str(value).lower(), value)
    if value is None or (option.one_or_more and value in ("", [""])):
        return None

    check = _checked_list if option.is_list else _checked_item
    value = check(name, option, value)
    if option.limit and not _is_within_limit(option.limit, value):
        raise UserError(f"--{name} must be {option.limit[0]}; it is {excerpt(str(value))}")

    if option.one_or_more and len(value) == 1:
        return value[0]
    return float(value) if option.kind is float and not option.is_list else value


def _checked_list(name: str, option: Option, value: Any) -> list[Any]:
    items = [value] if isinstance(value, (str, os.PathLike)) else value
    if type(items) not in (list, tuple):
        raise UserError(f"--{name}: expected a list, not {_shown(value)}")
    items = [_checked_item(name, option, item) for item in items]
    if "" in items or not (items or option.default == []):
        raise UserError(f"--{name} must be a list of one or more values, none of them empty")
    return items


def _checked_item(name: str, option: Option, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if option.choices and value not in option.choices:
        raise UserError(f"--{name} must be one of {', '.join(map(str, option.choices))}, not {_shown(value)}")
    if not _is_of_kind(value, option.kind):
        hint = ". In a recipe, put it in quotes" if option.kind is str else ""
        raise UserError(f"--{name}: expected {_EXPECTED[option.kind]}, not {_shown(value)}{hint}")

    if option.kind in (int, float) and option.most is not None:
        most = min(option.most, _LARGEST_INT) if option.kind is int else option.most
        if abs(value) > most:
            raise UserError(f"--{name} may be at most {most:,} in size; it is {_shown(value)}")
    if option.kind is dict and name in declared(Fields):  # what a subclass keeps in a dict is its own affair
        try:
            check_json(value)
        except UserError as error:
            raise UserError(f"--{name}: {error}") from error
    return value


def _is_of_kind(value: Any, kind: type) -> bool:
    if kind is float and (isinstance(value, float) or type(value) is int):
        return abs(value) <= sys.float_info.max  # NaN is not
    return type(value) is kind


def _is_within_limit(limit: Limit, value: Any) -> bool:
    _, test = limit
    try:
        return bool(test(value))
    except ValueError:
        return False


def _shown(value: Any) -> str:
    return excerpt(repr(value))
