"""A checkpoint on disk: JSON and safetensors, with checksums.

    state.json                  the format's version, the checksums, and all that is no tensor
    tensors.safetensors         the weights, the optimizer's state, and a batch still in use
    own-CHECKSUM.safetensors    the tensors of an edit's own state, and the buffers, if there are any

An evaluation can change the first and the last. The large file in between is written once.
"""

import hashlib
import json
from pathlib import Path

from torch import Tensor

from plaingrpo import Json, UserError
from plaingrpo.chat.source import file_digest
from plaingrpo.checkpoints.tensor_files import TensorWriter, read_tensor, tensor_names
from plaingrpo.run_folder import disk, run_file

_INDEX = "state.json"
_TENSORS = "tensors.safetensors"


def write_checkpoint(path: Path, content: Json, tensors: TensorWriter, own: TensorWriter) -> None:
    disk.flush_logs(path.parent)  # it counts on their lengths
    with disk.atomically(path) as draft:
        draft.mkdir()
        _write_the_rest(draft, content, tensors.write(draft / _TENSORS), own)


def amend_checkpoint(path: Path, content: Json, own: TensorWriter) -> None:
    """Keep the large file, and replace the rest. The new state.json makes that count, all at once."""
    disk.flush_logs(path.parent)
    with disk.writing(path):
        checksum = json.loads((path / _INDEX).read_bytes())["sha256"]["tensors"]
        _write_the_rest(path, content, checksum, own)


def _write_the_rest(path: Path, content: Json, checksum: str, own: TensorWriter) -> None:
    checksums = {"state": _digest(content), "tensors": checksum}
    if len(own) > 0:
        unnamed = path / "own-new.safetensors"
        with disk.atomically(unnamed) as draft:
            checksums["own"] = own.write(draft)
        unnamed.replace(path / _own_file(checksums["own"]))
    index = {"format_version": run_file.FORMAT_VERSION, "sha256": checksums, "state": content}
    disk.write(path / _INDEX, json.dumps(index).encode())
    for file in path.glob("own-*.safetensors"):
        if file.name not in _tensor_files(checksums):
            file.unlink()


def _own_file(checksum: str) -> str:
    return f"own-{checksum[:12]}.safetensors"


def _tensor_files(checksums: dict[str, str]) -> dict[str, str]:
    """The checksum of each file, by its name."""
    files = {_TENSORS: checksums["tensors"]}
    if "own" in checksums:
        files[_own_file(checksums["own"])] = checksums["own"]
    return files


def _digest(content: Json) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


class Checkpoint:
    """A checkpoint whose checksums hold, in the newest format. Its tensors are read when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        index = _verified_index(path)
        self.files: dict[str, Path] = {}  # of each tensor, by its name
        for file in _tensor_files(index["sha256"]):
            self.files |= dict.fromkeys(tensor_names(path / file), path / file)
        self.content: Json = index["state"]
        if index["format_version"] == 1:
            self.content = _from_format_1(self.content, list(self.files))
        self.is_in_warm_up = self.content["progress"].get("warm_up_losses") is not None

    def tensor(self, name: str) -> Tensor:
        return read_tensor(self.files[name], name)

    def names_under(self, prefix: str) -> list[str]:
        """What follows the prefix, in the names that have it."""
        return [name.removeprefix(prefix) for name in self.files if name.startswith(prefix)]


def _verified_index(path: Path) -> Json:
    file = _INDEX
    try:
        index: Json = json.loads((path / file).read_bytes())
        run_file.check_format(index["format_version"], path)
        if index["sha256"]["state"] != _digest(index["state"]):
            raise OSError("its checksum is wrong")
        for file, checksum in _tensor_files(index["sha256"]).items():
            if checksum != file_digest(path / file):
                raise OSError("its checksum is wrong")
    except UserError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        others = [other.name for other in disk.checkpoints(path.parent) if other != path]
        raise UserError(
            f"the checkpoint {path} is damaged ({file}: {error}). Move it out of the run folder, and "
            f"--resume will continue from {others[-1] if others else 'the start'}."
        ) from error
    return index


def _from_format_1(old: Json, tensors: list[str]) -> Json:
    """Its content was the progress and the batch. The optimizer's state was only in the tensors' names."""
    progress = dict(old)
    progress.setdefault("evaluated", True)  # those without the key were saved after evaluating
    batch = progress.pop("batch", None)
    latest = progress.pop("latest", {})  # those also kept the last norm and rate apart
    if progress["unlogged"]:
        for name, value in latest.items():
            progress["unlogged"].setdefault(name, []).append(value)

    state: dict[str, Json] = {}
    for name in tensors:
        key, _, parameter = name.partition(".")
        if key not in ("model", "reference", "batch"):
            state.setdefault(parameter, {})[key] = {"tensor": name, "is_cpu": True}
    optimizer = {"kind": None, "settings": None, "state": state}
    return {"progress": progress, "batch": batch, "optimizer": optimizer, "journal_state": None}
