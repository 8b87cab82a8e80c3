"""From a data set's name to its files: a file, a glob, a folder or a split, here or on the hub."""

import glob
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from plaingrpo import Json, UserError
from plaingrpo.config.options import as_list
from plaingrpo.console import excerpt
from plaingrpo.data.files import suffix_of
from plaingrpo.models.hub import data_files

_SHARDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_NO_SHARDS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB = re.compile(
    r"hf://datasets/(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?"
    r"(?:/(?P<path>.*))?"
)
_SPLIT = re.compile(r"(?<![a-z])(train|test|valid|validation|val|dev|eval)(?![a-z])")
_SAME_SPLIT = {"valid": "validation", "val": "validation", "dev": "validation", "eval": "test"}
_CONFIG_AND_SPLIT = re.compile(r"#(?P<config>[^#/]*)/(?P<split>[^#/]+)$")
_CARD_HEAD = re.compile(rb"\W*?---\s*\n(.*?)\n---", re.DOTALL)

_Fetch = Callable[..., object]  # downloads the files that match these patterns


def label_of(name: str, parts: int = 1) -> str:
    """A short name for metrics, from the last `parts` of the path."""
    ending = "/".join(name.rstrip("/").split("/")[-parts:])
    without_suffix = re.sub(r"(\.\w+)?(\.gz)?$", "", ending, count=1)
    return re.sub(r"\W+", "_", without_suffix).strip("_")


def find_files(name: str, start: Path) -> tuple[list[Path], str]:
    """The files in order, and a name that gives the same ones from any directory and on any day."""
    split = None if (start / Path(name).expanduser()).exists() else _CONFIG_AND_SPLIT.search(name)
    ending = split[0] if split else ""
    place = name.removesuffix(ending)
    fetch: _Fetch
    if place.startswith("hf://"):
        hub = _HUB.fullmatch(place)
        if not hub or (split and hub["path"]):
            raise UserError(
                f"{name}: expected hf://datasets/OWNER/NAME[@REVISION], then /PATH or #CONFIG/SPLIT"
            )
        repository = hub["repository"]
        revision = unquote(hub["revision"]) if hub["revision"] else None
        inside = (hub["path"] or "").strip("/")
        root = data_files(name, repository, revision, "README.md" if split else inside)
        commit = root.name
        lasting = f"hf://datasets/{repository}@{commit}{ending or '/' + inside}"
        fetch = partial(data_files, name, repository, commit)
    else:
        root = start
        inside = str(Path(place).expanduser())
        lasting = str(root / inside) + ending
        fetch = _fetch_nothing

    path = root / inside
    if split:
        found = _files_of_split(name, path, split["config"], split["split"], fetch)
    elif path.is_dir():
        found = _files_of_folder(name, path)
    else:
        found = [path] if path.exists() else _matches(root, inside)
    files = sorted(file for file in found if not file.is_dir())
    if not files:
        raise UserError(f"{name}: there is no such file, or it names no data file")
    return files, lasting


def _fetch_nothing(*patterns: str) -> None:
    """A local folder has all of its files."""


def _matches(root: Path, pattern: str) -> list[Path]:
    return [root / match for match in glob.glob(pattern, root_dir=root, recursive=True)]


def _shards(folder: Path) -> list[Path]:
    shards = []
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        is_data = suffix_of(path) in _SHARDS and path.name not in _NO_SHARDS
        is_saved_to_disk = path.match("data-*.arrow")  # its other Arrow files are caches
        if (is_data or is_saved_to_disk) and not is_hidden:
            shards.append(path)
    return shards


def _splits_in(path: Path, folder: Path) -> list[str]:
    """The splits that a shard's path names."""
    inside = path.relative_to(folder)
    if (folder / "dataset_dict.json").exists():  # from `save_to_disk`, with a folder for each split
        return [inside.parts[0]]
    return _SPLIT.findall(str(inside).lower())


def _files_of_folder(name: str, folder: Path) -> list[Path]:
    shards = _shards(folder)
    splits = {split for shard in shards for split in _splits_in(shard, folder)}
    for kinds in (splits, set(map(suffix_of, shards))):
        if len(kinds) > 1:
            raise UserError(
                f"{name} holds {' and '.join(sorted(kinds))} files. Name those that you mean with a glob, or "
                f"a split as in '{name}#/train'."
            )
    return shards


def _files_of_split(name: str, root: Path, config: str, split: str, fetch: _Fetch) -> list[Path]:
    """As the data set's card lists them, or else by their names."""
    configs = _configs_in_card(name, root / "README.md")
    if not configs:
        folder = "" if config == "default" else config
        fetch(folder)
        return _files_named_after(name, root / folder, split)
    defaults = [key for key, entry in configs.items() if entry.get("default") or key == "default"]
    choices = defaults or list(configs)
    entry = _pick(name, "config", configs, config or (choices[0] if len(choices) == 1 else ""))

    files = entry.get("data_files", "**/*")
    if isinstance(files, list) and all(isinstance(part, dict) for part in files):
        by_split = {part.get("split"): part.get("path") for part in files}
    else:
        by_split = {"train": files}
    paths = as_list(_pick(name, "split", by_split, split))
    patterns = [Path(entry.get("data_dir", ""), path).as_posix() for path in paths]
    fetch(*patterns)
    matches = {match for pattern in patterns for match in _matches(root, pattern)}
    return [match for match in matches if suffix_of(match) in _SHARDS]


def _files_named_after(name: str, folder: Path, split: str) -> list[Path]:
    by_split: dict[str, list[Path]] = {}
    for shard in _shards(folder):
        words = _splits_in(shard, folder) or ["train"]
        by_split.setdefault(_SAME_SPLIT.get(words[0], words[0]), []).append(shard)
    split = split if split in by_split else _SAME_SPLIT.get(split, split)
    return _pick(name, "split", by_split, split) if by_split else []


def _configs_in_card(name: str, card: Path) -> Json:
    head = _CARD_HEAD.match(card.read_bytes()) if card.exists() else None
    if not head:
        return {}
    try:
        configs = (yaml.safe_load(head[1]) or {}).get("configs", [])
        return {str(entry["config_name"]): entry for entry in configs}
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{name}: cannot read the configs in its README.md. Name its files instead."
        ) from error


def _pick(name: str, kind: str, choices: Json, key: str) -> Any:
    if key not in choices:
        fault = f"has no {kind} {key!r}" if key else f"needs a {kind} (--dataset_{kind})"
        listing = excerpt(", ".join(map(str, choices)), 300)
        raise UserError(f"{name.partition('#')[0]} {fault}. It has {listing}.")
    return choices[key]
