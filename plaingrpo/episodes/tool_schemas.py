"""What the model is told of a tool: a JSON Schema, from its type hints and its Google-style docstring."""

import inspect
import json
import re
from collections.abc import Iterable
from functools import partial
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from plaingrpo import Json, UserError
from plaingrpo.console import users_code
from plaingrpo.rewards.functions import Function, name_of, unwrapped

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    list: "array",
    dict: "object",
}
_CHOICES = re.compile(r"(?i)\(choices:\s*(.*)\)$")  # at the end of an argument's description


def parameters_of(function: Function) -> dict[str, inspect.Parameter]:
    """Those that the model fills in."""
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = inspect.signature(function).parameters
    return {name: parameter for name, parameter in parameters.items() if name not in bound}


def schema(function: Function) -> Json:
    """As transformers writes it."""
    name = name_of(function)
    with users_code(f"--tools: reading the type hints of {name}"):
        hints = get_type_hints(unwrapped(function))
    docstring = inspect.getdoc(unwrapped(function)) or ""
    summary, sections = _split_at(r"(?m)^(Args|Returns|Raises):", docstring)
    if not summary.strip():
        raise UserError(f"--tools: {name} needs a docstring, which tells the model what it is for")

    parameters = parameters_of(function)
    descriptions = _descriptions(parameters, sections.get("Args", ""))
    properties = {}
    for key, parameter in parameters.items():
        properties[key] = _type_of_argument(parameter, hints, name)
        if key in descriptions:
            properties[key] |= _with_choices(descriptions[key], f"{key} of {name}")

    arguments: Json = {"type": "object", "properties": properties}
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    if required:
        arguments["required"] = required
    described: Json = {"name": name, "description": summary.strip(), "parameters": arguments}
    result = _type(hints.get("return"))
    if result:
        if sections.get("Returns"):
            result["description"] = sections["Returns"].strip()
        described["return"] = result
    return {"type": "function", "function": described}


def _split_at(heading: str, text: str) -> tuple[str, dict[str, str]]:
    """The text before the first heading, and the text under each. The pattern's group is a heading's name."""
    first, *rest = re.split(heading, text)
    return first, dict(zip(rest[::2], rest[1::2], strict=True))


def _descriptions(names: Iterable[str], section: str) -> dict[str, str]:
    """Each stands behind "name:" or "name (type):", and may take several lines."""
    _, texts = _split_at(rf"(?m)^\s*({'|'.join(names)})(?: \(.*?\))?:", section)
    return {name: " ".join(text.split()) for name, text in texts.items()}


def _with_choices(description: str, whose: str) -> Json:
    found = _CHOICES.search(description)
    if found is None:
        return {"description": description}
    try:
        choices = json.loads(found[1])
    except ValueError:
        choices = None
    if not isinstance(choices, list):
        raise UserError(f'--tools: write the choices for {whose} in JSON, as in (choices: ["a", "b"])')
    choices = [choice.strip() if isinstance(choice, str) else choice for choice in choices]
    return {"enum": choices, "description": description[: found.start()].strip()}


def _type_of_argument(parameter: inspect.Parameter, hints: Json, tool: str) -> Json:
    is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    kind = _type(hints.get(parameter.name))
    if kind is None or not is_named:
        raise UserError(
            f"--tools: {parameter} of {tool} must be a named argument with a type hint made of str, int, "
            "float, bool, list, dict, Literal and None"
        )
    return kind


def _type(hint: Any) -> Json | None:
    """A hint in JSON Schema, or None if JSON cannot carry it."""
    origin = get_origin(hint) or hint  # of list[int], that is list
    members = get_args(hint)  # and these are (int,)
    if origin is Literal:
        return {"type": _TYPES.get(type(members[0]), "string"), "enum": list(members)}

    kinds = []
    for member in members:
        kind = {} if member is Any else _type(member)
        if kind is None:
            return None
        if member is not NoneType:
            kinds.append(kind)
    if origin in (Union, UnionType):
        return _any_of(kinds) | ({"nullable": True} if NoneType in members else {})
    if origin not in list(_TYPES):
        return None
    if not kinds:
        return {"type": _TYPES[origin]}
    return {"type": _TYPES[origin], "items" if origin is list else "additionalProperties": kinds[-1]}


def _any_of(kinds: list[Json]) -> Json:
    if len(kinds) == 1:
        return kinds[0]
    if all(list(kind) == ["type"] for kind in kinds):
        return {"type": sorted(kind["type"] for kind in kinds)}
    return {"anyOf": kinds}
