"""An edit's own state: the attributes that it gives the policy. They resume as they were, or are refused."""

import hashlib
import json
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from plaingrpo import UserError
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.tensor_files import check_storable, raw_bytes
from plaingrpo.checkpoints.values import pack, unpack
from plaingrpo.ranks.ranks import Ranks

_OF_EVERY_POLICY = ("model", "cfg", "optimizer", "reference", "batch")


def own_state(policy: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(policy).items() if name not in _OF_EVERY_POLICY}


def pack_state(state: dict[str, Any], tensors: dict[str, Tensor]) -> list[Any]:
    """Its entries as JSON. What no checkpoint could give back as it is, is refused by name."""
    entries = []
    seen: set[int] = set()
    for n, (name, value) in enumerate(state.items()):
        if isinstance(value, nn.Module):
            value = dict(value.state_dict())
        its_tensors: dict[str, Tensor] = {}
        try:
            _refuse_shared(value, seen)
            entries.append(pack([name, value], f"state.{n}", its_tensors))
            for tensor in its_tensors.values():
                check_storable(tensor)
        except UserError as error:
            raise UserError(f"in policy.{name}, {error}") from None
        except RecursionError:
            raise UserError(f"policy.{name} is nested too deeply to save") from None
        tensors |= its_tensors
    return entries


def _refuse_shared(value: Any, seen: set[int]) -> None:
    if isinstance(value, list | dict | set | Tensor):
        if id(value) in seen:
            raise UserError(f"one {type(value).__name__} stands in two places, and would come back as two")
        seen.add(id(value))
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_shared(item, seen)


def restore_state(policy: Any, saved: Checkpoint, ranks: Ranks) -> None:
    """A module, container or tensor that is there already is filled in place, as others may refer to it."""
    for name, value in unpack(saved.content["journal_state"] or [], saved.tensor, policy.model.device):
        present = vars(policy).get(name)
        if isinstance(present, nn.Module):
            present.load_state_dict(value)
        elif isinstance(present, Tensor) and _is_like(present, value):
            present.detach().copy_(ranks.shard_like(value, present))
        elif isinstance(present, list) and isinstance(value, list):
            present[:] = value
        elif isinstance(present, dict) and isinstance(value, dict):
            present.clear()
            present.update(value)
        else:
            vars(policy)[name] = value


def _is_like(tensor: Tensor, value: Any) -> bool:
    return isinstance(value, Tensor) and value.shape == tensor.shape and value.dtype == tensor.dtype


def state_digest(state: dict[str, Any]) -> str:
    """Equal for equal states. Sharded tensors are meant to differ between ranks, and are left out."""
    tensors: dict[str, Tensor] = {}
    digest = hashlib.sha256(json.dumps(pack_state(state, tensors)).encode())
    for tensor in tensors.values():
        if type(tensor.detach()) is Tensor:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def variables_of(loop: Generator[Any, None, None], only: Any = None) -> dict[str, str]:
    """A digest of each of the loop's variables that holds plain data, or of `only` these."""
    digests = {}
    for name, value in loop.gi_frame.f_locals.items():  # type: ignore[attr-defined]
        if (only is None or name in only) and not isinstance(value, nn.Module):
            with suppress(UserError):
                digests[name] = state_digest({name: value})
    return digests
