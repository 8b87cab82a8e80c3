"""Safetensors files, written and read one tensor at a time: a sharded model is never whole in memory."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from plaingrpo import Json, UserError
from plaingrpo.ranks.ranks import Ranks

_ALIGNMENT = 8  # bytes; also the size of the number at the start of the file, which is the header's length
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def check_storable(tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES or tensor.layout != torch.strided:
        kind = tensor.layout if tensor.dtype in _DTYPES else tensor.dtype
        raise UserError(f"a checkpoint cannot hold a tensor in {kind}. Use a dense one of real numbers.")


def raw_bytes(tensor: Tensor) -> memoryview:
    numbers = tensor.detach().cpu().contiguous().view(-1)
    in_a_row = numbers.as_strided(numbers.shape, [1])  # with one number or none, the stride can be anything
    return in_a_row.view(torch.uint8).numpy().data


class TensorWriter:
    """It writes one file, and is a context manager. Rank 0 calls `write` inside the block.

    Gathering a sharded tensor needs every trainer, so the others enter the block too. At its end, each rank
    takes part in gathering whatever it has not written.
    """

    def __init__(self, tensors: Mapping[str, Tensor], ranks: Ranks) -> None:
        # The widest numbers come first, so that every tensor starts at a multiple of its own width.
        names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
        self._tensors = {name: tensors[name].detach() for name in names}
        self._gathered = (ranks.whole(tensor) for tensor in self._tensors.values())  # each when it is needed

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> "TensorWriter":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None or isinstance(error, UserError):  # a full disk must not leave the others waiting
            for _ in self._gathered:
                pass

    def write(self, path: Path) -> str:
        """Write the file, and return its SHA-256."""
        header = self._header()
        checksum = hashlib.sha256(header)
        with path.open("wb") as file:
            file.write(header)
            for tensor in self._gathered:
                content = raw_bytes(tensor)
                file.write(content)
                checksum.update(content)
        return checksum.hexdigest()

    def _header(self) -> bytes:
        entries: Json = {"__metadata__": {"format": "pt"}}  # transformers asks for it
        start = 0
        for name, tensor in self._tensors.items():
            check_storable(tensor)
            end = start + tensor.numel() * tensor.element_size()
            entries[name] = {
                "dtype": _DTYPES[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": [start, end],
            }
            start = end
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % _ALIGNMENT)
        return len(text).to_bytes(_ALIGNMENT, "little") + text


def tensor_names(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return file.keys()


def read_tensor(path: Path, name: str) -> Tensor:
    """The file is opened anew for each tensor, since what was read stays in memory while it is open."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).clone()
