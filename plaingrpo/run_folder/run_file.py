"""Reads a run's config.json, which is what makes a folder a run folder."""

import json
import os
from pathlib import Path
from typing import Any

from plaingrpo import Json, UserError

FORMAT_VERSION = 2  # of a run folder: its config, logs and checkpoints


def check_format(version: object, path: Path) -> None:
    """Every earlier format opens."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(f"{path} has format version {version}: it needs a newer plaingrpo")


def is_run(folder: Path) -> bool:
    """Whether a run wrote the folder's config.json. A model has a file of that name too."""
    return "format_version" in _read(folder / "config.json")


def read_run(folder: Path) -> Json:
    """The content of a run's config.json."""
    path = folder / "config.json"
    config = _read(path)
    if "format_version" in config:
        check_format(config["format_version"], path)
        if isinstance(config.get("inputs"), dict):
            return after_a_move(config, folder)
    raise UserError(
        f"{folder} is no run folder: it has no config.json that a run wrote. Name the folder that has the "
        "run's metrics.jsonl. A new run takes a model as --model, and a recipe as --config."
    )


def after_a_move(config: Json, folder: Path) -> Json:
    """The config, with each path that led into the run's folder leading to where that folder is now.

    A golden run holds its own model, data and reward, so it opens anywhere.
    """
    if not (folder / "metrics.jsonl").exists():  # a copy of config.json alone: the run has not moved
        return config
    then = f"{config.get('output_dir')}{os.sep}"

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return [moved(item) for item in value]
        if not isinstance(value, str) or not value.startswith(then):
            return value
        inside = value.removeprefix(then)
        file, _, _ = inside.partition(":")  # a function is named as file.py:function
        return str(folder.absolute() / inside) if (folder / file).exists() else value

    return {name: moved(value) for name, value in config.items()}


def _read(path: Path) -> Json:
    """Empty if the file is absent, or is someone else's and holds no mapping."""
    if not path.is_file():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(error, OSError) or path.with_name("metrics.jsonl").exists():
            raise UserError(f"cannot read the config {path}: {error}") from error
        return {}
    return config if isinstance(config, dict) else {}
