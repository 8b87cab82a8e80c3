"""Any torch.optim optimizer, into a checkpoint and back.

Its own `load_state_dict` would need every tensor at once, and would change the dtype of some.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from plaingrpo import Tensors, UserError
from plaingrpo.checkpoints.checkpoint import Checkpoint
from plaingrpo.checkpoints.values import pack, unpack
from plaingrpo.ranks.ranks import Ranks


def parameter_names(optimizer: Optimizer, model: nn.Module) -> dict[Tensor, str]:
    """A name for each parameter. One from outside the model, such as a critic's, is named by its place."""
    in_model = {p: name for name, p in model.named_parameters()}
    names: dict[Tensor, str] = {}
    for g, group in enumerate(optimizer.param_groups):
        for n, p in enumerate(group["params"]):
            names[p] = in_model.get(p, f"optimizer.{g}.{n}")
    return names


def pack_optimizer(optimizer: Optimizer, names: dict[Tensor, str], tensors: Tensors) -> dict[str, Any]:
    """Its state as JSON. The tensors go into `tensors`, under names such as exp_avg.norm.weight."""
    state = {}
    for p, name in names.items():
        entries = optimizer.state.get(p)
        if entries:
            state[name] = {key: pack(x, f"{key}.{name}", tensors) for key, x in entries.items()}
    # A scheduler, or the optimizer itself, may have changed a group's numbers.
    numbers = [_numbers(group) for group in optimizer.param_groups]
    return {"kind": type(optimizer).__name__, "settings": pack(numbers, "settings", tensors), "state": state}


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in group.items() if type(x) in (int, float, Tensor)}


def restore_optimizer(
    optimizer: Optimizer, names: dict[Tensor, str], saved: Checkpoint, ranks: Ranks
) -> None:
    packed = saved.content["optimizer"]
    kind = type(optimizer).__name__
    if packed["kind"] not in (None, kind):
        raise UserError(
            f"cannot resume: {saved.path} holds the state of {packed['kind']}, and this program makes "
            f"{kind}. Undo that, or export the checkpoint and start a new run from it."
        )
    for n, group in enumerate(optimizer.param_groups):
        for p in group["params"]:
            read = partial(_read_for, p, group, saved, ranks)
            for key, x in packed["state"].get(names[p], {}).items():
                optimizer.state[p][key] = unpack(x, read, p.device)
        if group["params"] and n < len(packed["settings"] or ()):
            group.update(unpack(packed["settings"][n], saved.tensor, group["params"][0].device))


def _read_for(p: Tensor, group: dict[str, Any], saved: Checkpoint, ranks: Ranks, name: str) -> Tensor:
    """A tensor of p's state, where the optimizer would have put it."""
    tensor = saved.tensor(name)
    is_counter = tensor.dim() == 0 and (p.dim() > 0 or name.startswith("step."))
    if is_counter and not (group.get("fused") or group.get("capturable")):
        return tensor  # on the CPU
    if tensor.shape == p.shape:
        tensor = ranks.shard_like(tensor, p)
    return tensor.to(p.device)
