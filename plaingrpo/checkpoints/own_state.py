"""An edit's own state: the attributes that it gives the policy. They resume as they were, or are refused."""

import hashlib
import io
import json
import pickle
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from plaingrpo import Tensors, UserError
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.tensor_files import raw_bytes
from plaingrpo.checkpoints.values import pack, unpack
from plaingrpo.ranks.ranks import Ranks

_OF_EVERY_POLICY = ("model", "cfg", "optimizer", "reference", "batch")


def own_state(policy: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(policy).items() if name not in _OF_EVERY_POLICY}


def pack_state(state: dict[str, Any], tensors: Tensors) -> list[Any]:
    """The state's entries as JSON. What no checkpoint could give back as it is, is refused by name."""
    entries = []
    seen: set[int] = set()
    for n, (name, value) in enumerate(state.items()):
        if isinstance(value, nn.Module):
            value = dict(value.state_dict())
        try:
            _refuse_shared(value, seen)
            entries.append(pack([name, value], f"state.{n}", tensors))
        except (UserError, RecursionError) as error:
            raise UserError(f"in policy.{name}, {error}") from None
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


def refuse_lost_state(policy: Any, loop: Any, variables: dict[str, str], ranks: Ranks) -> None:
    """Refuse what a resume would not bring back. `variables` are those of the loop when it began."""
    now = variables_of(loop, variables)
    for name, digest in variables.items():
        if now.get(name) != digest:
            raise UserError(
                f"the variable {name} of `train` changes from step to step, and a resume would lose "
                f"that. Make it policy.{name}, which is saved with the run."
            )
    # Every rank takes part, since one that only samples may have no state where the others have some.
    state = own_state(policy)
    if len(set(ranks.gather(_digest(state)))) > 1:
        raise UserError(
            f"the ranks differ in the policy's attributes ({', '.join(state)}), and a run saves them only "
            "once. Compute them outside `backward`'s micro-batches, where every rank sees the whole batch."
        )


def _digest(state: dict[str, Any]) -> str:
    """Equal for equal states. Sharded tensors are meant to differ between ranks, and are left out."""
    tensors: Tensors = {}
    digest = hashlib.sha256(json.dumps(pack_state(state, tensors)).encode())
    for tensor in tensors.values():
        if type(tensor.detach()) is Tensor:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def variables_of(loop: Any, only: Any = None) -> dict[str, str]:
    """A digest of each variable in the generator `train`, or of `only` these."""
    variables = loop.gi_frame.f_locals
    policy, *arguments = [variables[name] for name in loop.gi_code.co_varnames[: loop.gi_code.co_argcount]]
    saved = [policy, *arguments, *vars(policy).values(), *policy.model.modules(), *policy.model.parameters()]
    digests = {}
    for name, value in variables.items():
        if only is None or name in only:
            with suppress(TypeError, UserError, pickle.PicklingError):  # such as an open file
                digests[name] = _Digester(saved).digest(value)
    return digests


class _Digester(pickle.Pickler):
    """Pickle sees all that an object holds, so any change shows in its bytes. They are never loaded."""

    def __init__(self, saved: list[Any]) -> None:
        self._bytes = io.BytesIO()
        self._saved = {id(x) for x in saved if not isinstance(x, int | float | str)}
        super().__init__(self._bytes)

    def digest(self, value: Any) -> str:
        self.dump(value)
        return hashlib.sha256(self._bytes.getvalue()).hexdigest()

    def persistent_id(self, value: Any) -> Any:
        """What stands for the value, or None to look inside it."""
        if id(value) in self._saved or isinstance(value, FunctionType | ModuleType | type):
            return id(value)
        if isinstance(value, nn.Module):  # too large to read at each step, and only training moves it
            return any(p.grad is not None for p in value.parameters())
        return _digest({"": value}) if isinstance(value, Tensor) else None
