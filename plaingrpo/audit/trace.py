"""Reads a trace, and refuses one that is malformed. Sizes are checked before anything is loaded."""

import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plaingrpo import AnyPath, UserError
from plaingrpo.console import excerpt
from plaingrpo.run_folder.disk import writing

Trace = dict[str, Tensor]

MAX_ELEMENTS = 2**24  # in one array
RESULTS = ("advantages", "loss", "logps_grad")

# N completions, padded to T tokens, and their prompts to P. S is any number.
_SHAPES = {
    "rewards": "N",
    "group": "N",
    "micro_batch": "N",
    "completion_mask": "NT",
    "logps": "NT",
    "old_logps": "NT",
    "ref_logps": "NT",
    "sampler_logps": "NT",
    "entropy": "NT",
    "advantages": "N",
    "loss": "",
    "logps_grad": "NT",
    "stop_id": "S",
    "prompt_ids": "NP",
    "prompt_mask": "NP",
    "completion_ids": "NT",
}
_MAY_BE_BY_TOKEN = ("rewards", "advantages")
_IDS = ("group", "micro_batch")
_OF_PACKS = ("cu_seqlens", "position_ids")
_KNOWN = (*_SHAPES, *_OF_PACKS)


def read_trace(source: AnyPath | Mapping[str, Any]) -> tuple[Trace, list[str]]:
    """The arrays in their own dtypes, with masks as bool, and the names of those that are not a trace's.

    The results may still hold NaN: see `refuse_nan`.
    """
    arrays = source if isinstance(source, Mapping) else _read_file(Path(source))
    trace = {name: _tensor(name, x) for name, x in arrays.items() if name in _KNOWN and x is not None}
    scores = ["advantages"] if "advantages" in trace and "rewards" not in trace else ["rewards", "group"]
    for name in (*scores, "completion_mask", "logps"):
        if name not in trace:
            names = excerpt(", ".join(arrays), 300) or "none"
            raise UserError(f"the trace lacks the array {name}. It has: {names}")

    logps = trace["logps"]
    is_padded = logps.dim() == 2 and len(logps) > 1 and trace[scores[-1]].shape[:1] == logps.shape[:1]
    cuts = {name: trace.pop(name) for name in _OF_PACKS if name in trace}
    if cuts and not is_padded:
        name = next(iter(cuts))
        trace = _unpacked(trace, _spans(name, cuts[name], trace["completion_mask"].flatten()))
    trace = _in_shape(trace)

    for name, x in trace.items():
        if x.is_complex() or (x.is_floating_point() and x.element_size() < 2):
            raise UserError(f"{name} must hold real numbers of 16 bits or more, not {x.dtype}")
        if name.endswith("mask"):
            if not ((x == 0) | (x == 1)).all():
                raise UserError(f"{name} must hold only 0 and 1")
            trace[name] = x.bool()
    refuse_nan(trace, [name for name in trace if name not in RESULTS])
    for name in trace.keys() & _IDS:  # numbered anew, from 0
        ids = trace[name] if trace[name].is_floating_point() else trace[name].long()
        _, trace[name] = ids.unique(return_inverse=True)
    return trace, [name for name in arrays if name not in _KNOWN]


def not_finite(trace: Trace, name: str) -> Tensor:
    """Where an array is NaN or infinite in a position that counts."""
    x = trace[name]
    mask = trace["completion_mask"]
    if name == "rewards":  # NaN is unscored
        return x.isinf()
    if name == "advantages":
        return ~x.isfinite() & (mask if x.dim() == 2 else mask.any(1))
    if _SHAPES[name] == "NT":
        return ~x.isfinite() & mask
    return ~x.isfinite()


def first_nan(trace: Trace, names: Iterable[str] = RESULTS) -> str | None:
    """The first of these arrays that is not finite."""
    return next((name for name in names if name in trace and not_finite(trace, name).any()), None)


def refuse_nan(trace: Trace, names: Iterable[str]) -> None:
    name = first_nan(trace, names)
    if name:
        where = not_finite(trace, name).nonzero()[0].tolist()
        raise UserError(f"{name}{where or ''} is NaN or infinite, in a position that counts")


# ---------------------------------------------------------------------------- files


def _read_file(path: Path) -> dict[str, Any]:
    """Every array by its name. One that is not a trace's is None, and is never loaded."""
    try:
        if path.suffix.lower() == ".npz":
            return _read_npz(path)
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        raise UserError("a trace is a .safetensors or .npz file. Pickles, such as .pt, are never loaded.")
    except (OSError, ValueError, EOFError, RuntimeError, SafetensorError, BadZipFile, zlib.error) as error:
        raise UserError(f"cannot read the trace {path}: {error}") from error


def _read_safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        arrays: dict[str, Any] = dict.fromkeys(file.keys())
        known = [name for name in arrays if name in _KNOWN]
        for name in known:
            _check_size(name, file.get_slice(name).get_shape())
        return arrays | {name: file.get_tensor(name) for name in known}


def _read_npz(path: Path) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    with ZipFile(path) as archive:
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            with archive.open(member) as file:
                if np.lib.format.read_magic(file) == (1, 0):
                    shape, _, dtype = np.lib.format.read_array_header_1_0(file)
                else:
                    shape, _, dtype = np.lib.format.read_array_header_2_0(file)
                if dtype.hasobject:
                    raise UserError(f"{name} holds pickled objects, which are never loaded. Save arrays.")
                _check_size(name, shape, dtype.itemsize)
                file.seek(0)
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False) if name in _KNOWN else None
    return arrays


def _check_size(name: str, shape: Sequence[int], item_size: int = 8) -> None:
    """An element that is wider than a float64, such as a long text, counts as several."""
    if math.prod(shape) * max(item_size, 8) > 8 * MAX_ELEMENTS:
        raise UserError(f"{name} is too large: its shape {list(shape)} exceeds {MAX_ELEMENTS:,} elements")


def write_trace(trace: Trace, path: Path) -> None:
    if path.suffix not in (".safetensors", ".npz"):
        raise UserError(f"{path} must end in .safetensors or .npz")
    if path.exists():
        raise UserError(f"{path} exists: name a new file")
    with writing(path):
        if path.suffix == ".npz":
            arrays: Any = trace
            np.savez(path, **arrays)
        else:
            save_file(trace, path)


# ---------------------------------------------------------------------------- as trainers hold them


def _tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    array = np.asarray(value)
    is_text = array.dtype.kind in "US"
    is_real = array.dtype.kind in "biuf" and array.dtype.itemsize <= 8
    if is_text and name in _IDS:
        _, ids = np.unique(array, return_inverse=True)
        array = ids.reshape(array.shape)
    elif not is_real:
        raise UserError(f"{name} must hold real numbers, not {array.dtype}")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def _unpacked(trace: Trace, spans: list[tuple[int, int]]) -> Trace:
    """Completions that were packed end to end, padded on the right instead."""
    if not spans:
        return trace
    _check_size("logps", (len(spans), max(end - start for start, end in spans)))
    unpacked = {}
    for name, x in trace.items():
        is_by_token = _SHAPES[name] == "NT" or name in _MAY_BE_BY_TOKEN
        if is_by_token and x.numel() == trace["logps"].numel():
            x = pad_sequence([x.flatten()[start:end] for start, end in spans], batch_first=True)
        unpacked[name] = x
    return unpacked


def _spans(name: str, cuts: Tensor, mask: Tensor) -> list[tuple[int, int]]:
    """Where each completion starts and ends in the pack. `name` says what kind of array `cuts` is."""
    edges = cuts.flatten().long().tolist()
    if name == "position_ids":
        edges = [n for n, position in enumerate(edges) if position == 0] + [len(edges)]
    spans = list(pairwise(edges))
    rises_from_0 = bool(spans) and edges[0] == 0 and all(start < end for start, end in spans)
    if not rises_from_0 or edges[-1] > len(mask) or mask[edges[-1] :].any():
        raise UserError(
            f"{name} must cut the {len(mask)} packed tokens into completions, from the first token on"
        )
    if name == "position_ids":  # padding has position 0 too
        spans = [(start, end) for start, end in spans if end - start > 1 or mask[start:end].any()]
    return spans


def _in_shape(trace: Trace) -> Trace:
    """Each array in the shape that _SHAPES gives it. Only advantages may be N×T instead."""
    shape = trace["logps"].shape
    if len(shape) != 2 or not shape.numel():
        raise UserError(
            f"logps has shape {list(shape)}, but must be N×T and not empty, "
            "or else packed, with cu_seqlens or position_ids"
        )
    sizes = {"N": shape[0], "T": shape[1]}
    mask = trace["completion_mask"]
    shaped = {}
    for name, x in trace.items():
        letters = _SHAPES[name]
        if name == "stop_id" or (letters == "N" and x.shape == (sizes["N"], 1)):
            x = x.flatten()
        elif name == "loss" and x.numel() == 1:
            x = x.reshape(())
        elif name in _MAY_BE_BY_TOKEN and x.shape == mask.shape == shape:
            x = _by_completion(name, x, mask.bool())
        if name == "advantages" and x.shape == shape:
            letters = "NT"

        for letter in letters:  # the first array that has P or S says how large that is
            sizes.setdefault(letter, x.shape[-1] if x.dim() else 0)
        expected = [sizes[letter] for letter in letters]
        if list(x.shape) != expected:
            wanted = f"{'×'.join(letters)} = {expected}" if letters else "a scalar"
            raise UserError(f"{name} has shape {list(x.shape)}, but must be {wanted}")
        shaped[name] = x
    return shaped


def _by_completion(name: str, x: Tensor, mask: Tensor) -> Tensor:
    """Rewards or advantages [N, T] as [N]. Advantages that vary along a completion stay as they are."""
    is_on_one_token = ((x != 0).sum(1) <= 1).all()
    if name == "rewards" and is_on_one_token:  # as verl holds them
        return x.sum(1)
    first = x.gather(1, mask.byte().argmax(1, keepdim=True))
    is_like_first = (x == first) | (x.isnan() & first.isnan())
    if is_like_first[mask].all():
        return first[:, 0]
    return x.where(mask, 0).sum(1) if name == "rewards" else x
