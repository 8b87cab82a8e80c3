"""--fsdp, on PyTorch's FSDP2. Each trainer keeps a slice of every weight, as a DTensor.

A block's weights are gathered for its forward and its backward pass, and its gradient is summed back into
slices. The optimizer's state then has the slices' size. All trainers must make the same number of passes.
"""

import copy
import ctypes
import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate

from plaingrpo.fast import twins
from plaingrpo.model import Transformer

_M_MMAP_THRESHOLD = -3  # the number of that setting in glibc's malloc.h
_LARGE_BYTES = 2**20


class Sharding:
    """Shards a model in place. `group` holds the trainers, and so does `saving_group`, on the CPU."""

    def __init__(self, model: Transformer, group: Any, saving_group: Any) -> None:
        if model.device.type == "cpu":
            _give_back_large_buffers()
        self._mesh = DeviceMesh.from_group(group, model.device.type, mesh_dim_names=("trainers",))
        self._saving_mesh = DeviceMesh.from_group(saving_group, "cpu", mesh_dim_names=("saving",))
        # A sharded model cannot be copied, so copies are made of this one, which has no weights.
        no_weights = {
            p: torch.empty(p.shape, dtype=model.norm.weight.dtype, device="meta") for p in model.parameters()
        }
        self._skeleton = _copy_with(model, no_weights)
        self._shard(model, model.norm.weight.detach())

    def _shard(self, model: Transformer, like: Tensor) -> None:
        """Shard one block at a time. Until its turn, a block's matrices may still lie in their file."""
        # A block's matrices are gathered in the compute dtype. Its norms must not be, so they go first.
        norms = [x for x in model.layers.modules() if isinstance(x, nn.RMSNorm) and model.bfloat16_compute]
        narrow = MixedPrecisionPolicy(model.compute_dtype, like.dtype, cast_forward_inputs=False)
        for module in [*norms, *model.layers, model]:
            policy = narrow if module in model.layers else MixedPrecisionPolicy()
            for p in module.parameters():
                if not isinstance(p, DTensor):
                    p.data = p.data.to(like)
            # The embedding and the head stay gathered until backward, since `logps` follows `forward`.
            sharded: Any = fully_shard(
                module, mesh=self._mesh, reshard_after_forward=module is not model, mp_policy=policy
            )
            # A sum, not a mean: the token weights are normalised over all ranks already.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def sharded_copy(self, model: Transformer) -> Transformer:
        """A copy of the model, which shares the weights that never move."""
        twin = copy.deepcopy(self._skeleton)
        self._shard(twin, torch.empty(0, dtype=model.norm.weight.dtype, device="meta"))
        copies = {p: nn.Parameter(p.detach().clone()) for p in model.parameters() if p.requires_grad}
        slices = {name: copies.get(p, p) for name, p in model.named_parameters(remove_duplicate=False)}
        twin.load_state_dict(copy.deepcopy(dict(model.named_buffers())) | slices, strict=False, assign=True)
        return twin

    def gathered_copy(self, model: Transformer) -> Transformer:
        """A whole copy to sample with: completions end at different times, so ranks cannot keep in step."""
        in_blocks = set(model.layers.parameters())
        weights = {}
        for empty, p in zip(self._skeleton.parameters(), model.parameters(), strict=True):
            dtype = model.compute_dtype if p in in_blocks and p.dim() == 2 else p.dtype
            weights[empty] = self.gathered(p.detach().to(dtype))
        buffers = dict(zip(self._skeleton.buffers(), model.buffers(), strict=True))
        return twins.for_decoding_in_place(_copy_with(self._skeleton, weights | buffers))

    def gathered_for_saving(self, tensor: Any) -> Tensor:
        """It uses a group of its own, since a failure may have left the other in the middle of a pass."""
        ours = tensor.to_local().detach().cpu()
        layout: Any = {"shape": tensor.shape, "stride": tensor.stride()}
        return self.gathered(DTensor.from_local(ours, self._saving_mesh, tensor.placements, **layout))

    def covers(self, thing: Tensor | nn.Module) -> bool:
        return isinstance(thing, (DTensor, FSDPModule))

    def gathered(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def slice_like(self, whole: Tensor, sharded: Any) -> Tensor:
        """This rank's slice of a tensor. Every rank has the whole of it, so nothing is sent."""
        everywhere = DTensor.from_local(whole.to(sharded.device), sharded.device_mesh, [Replicate()])
        return everywhere.redistribute(placements=sharded.placements)

    def finish_passes(self, model: Any, idle: int) -> None:
        """Make `idle` more passes, which add 0 to the gradient. Then give up what is still gathered."""
        token = torch.zeros(1, dtype=torch.long, device=model.device)
        for _ in range(idle):
            logps, _ = model.logps(model(token[None])[0], token)
            if logps.requires_grad:
                (0 * logps.sum()).backward()
        model.reshard()


def _give_back_large_buffers() -> None:
    """This lasts for the process. glibc would keep freed weights' room, and undo what sharding saves."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)


def _copy_with(model: Transformer, tensors: dict[Any, Tensor]) -> Transformer:
    """A copy of the model, with these tensors in the places of its own."""
    memo: dict[int, Any] = {}
    for old, new in tensors.items():
        memo[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    return copy.deepcopy(model, memo)
