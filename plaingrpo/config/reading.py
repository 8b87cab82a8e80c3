"""Reads --config files and JSON flags, within limits that keep a strange one from taking long."""

import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from plaingrpo import UserError, Values
from plaingrpo.console import excerpt
from plaingrpo.run_folder import run_file
from plaingrpo.run_folder.json_values import as_dict, decoded

_MOST_LEVELS = 32
_MOST_VALUES = 100_000
_MOST_CHARACTERS = 10_000_000  # also the bytes of a file in JSON
_MOST_YAML_BYTES = 250_000  # YAML is far slower to parse
_TOO_DEEP = f"it is nested more than {_MOST_LEVELS} levels deep, or holds itself"


def read_config(path: Path) -> Values:
    """A recipe in YAML or JSON, or a run's config.json."""
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    try:
        if is_yaml:
            content = _parse_yaml(_read_text(path, _MOST_YAML_BYTES))
        else:
            content = parse_json(_read_text(path, _MOST_CHARACTERS))
    except (OSError, ValueError, yaml.YAMLError) as error:
        cause = excerpt(" ".join(str(error).split()), 300)
        form = "YAML" if is_yaml else "JSON"
        hint = "" if is_yaml or path.suffix == ".json" else ". A file in YAML must end in .yaml"
        raise UserError(f"cannot read the config {path} as {form}: {cause}{hint}") from error

    if not isinstance(content, dict) or not all(isinstance(name, str) for name in content):
        raise UserError(f"the config {path} must hold one mapping, from the options' names to their values")
    if "format_version" in content:
        run_file.check_format(content["format_version"], path)
        return run_file.after_a_move(content, path.parent)
    return content


def _read_text(path: Path, most_bytes: int) -> str:
    with path.open("rb") as file:
        raw = file.read(most_bytes + 1)
    if len(raw) > most_bytes:
        raise UserError(f"it is larger than {most_bytes:,} bytes")
    return decoded(raw)


def parse_json(text: str) -> Any:
    """As json.loads, but within the limits, and a key may stand only once."""

    try:
        content = json.loads(text, object_pairs_hook=as_dict)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    _check_size(content)
    return content


# ---------------------------------------------------------------------------- YAML


class _Yaml(yaml.SafeLoader):
    """YAML as people mean it: 1e-6 is a number, 0100 is a hundred, and a date or 1:30 is text."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        as_dict([(key.value, x) for key, x in node.value if isinstance(key, yaml.ScalarNode)])  # no repeats
        return node

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:  # YAML would read it in base 60
            return node.value
        if node.tag == _FLOAT:
            return self.construct_yaml_float(node)
        if _DECIMAL.match(node.value):  # YAML would read a leading 0 as base 8
            return int(node.value.replace("_", ""))
        return self.construct_yaml_int(node)


_INT = "tag:yaml.org,2002:int"
_FLOAT = "tag:yaml.org,2002:float"
_DECIMAL = re.compile(r"[-+]?[0-9][0-9_]*$")
_Yaml.add_implicit_resolver(_INT, _DECIMAL, None)
_Yaml.add_implicit_resolver(_FLOAT, re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+$"), None)
_Yaml.add_constructor(_INT, _Yaml.construct_number)
_Yaml.add_constructor(_FLOAT, _Yaml.construct_number)
_Yaml.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _parse_yaml(text: str) -> Any:
    loader = _Yaml(io.StringIO(text))  # given the text itself, each error would quote it
    try:
        root = loader.get_single_node()
        _check_size(root)  # before any alias is written out
        return root and loader.construct_document(root)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except (LookupError, TypeError) as error:  # as from `!!bool maybe`
        raise UserError(f"a value does not fit its !! tag ({error})") from error


# ---------------------------------------------------------------------------- limits


def check_json(value: Any) -> None:
    """Refuse what is past the limits, or what a run's config.json would not give back as it was."""
    _check_size(value)
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(value, allow_nan=False)) == value:
            return
    raise UserError(
        "it may hold only what JSON has: text as keys, lists, text, finite numbers, true, false and null"
    )


def _check_size(root: Any) -> None:
    """Refuse a value, or a YAML node, that is too deep or too large once its aliases are written out."""
    waiting = [(root, 0)]
    values = 0
    characters = 0
    while waiting:
        value, level = waiting.pop()
        if isinstance(value, yaml.MappingNode):
            value = [node for pair in value.value for node in pair]
        elif isinstance(value, yaml.Node):
            value = value.value
        elif isinstance(value, dict):
            value = [*value, *value.values()]

        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, (list, tuple)):
            values += len(value)
            waiting += [(part, level + 1) for part in value]
        if level > _MOST_LEVELS:
            raise UserError(_TOO_DEEP)
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise UserError(
                f"it holds more than {_MOST_VALUES:,} values or {_MOST_CHARACTERS:,} characters, "
                "counting each alias in full"
            )
