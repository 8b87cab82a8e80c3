"""Who does which work under torchrun. In a single process, each method here does nothing.

Every rank runs the same loop and holds the whole generation batch. A rank samples its share of the
rollouts and trains on its share of the completions; the results are then summed or gathered. With sampler
ranks, those only sample and the trainers only train. Plain data travels as JSON.
"""

import copy
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from plaingrpo import Json, UserError
from plaingrpo.collate import Completion, Rollout
from plaingrpo.config import Config
from plaingrpo.model import Transformer
from plaingrpo.ranks.contact import Contact, dist, wait_for
from plaingrpo.ranks.gpu_flags import gpu_flags

if TYPE_CHECKING:
    from plaingrpo.ranks.sharding import Sharding

_Value = TypeVar("_Value")
_FIRST_TORCH_FOR_FSDP = "2.8"


class _Groups(NamedTuple):
    """The process groups that carry weights and gradients."""

    trainers: Any
    samplers: Any  # and rank 0, which sends to them
    everyone: Any


class Ranks:
    """One process's place among the others. `join_ranks` makes one, and `ALONE` is a process by itself."""

    def __init__(
        self, rank: int = 0, world: int = 1, samplers: int = 0, timeout: int = 1800, fsdp: bool = False
    ) -> None:
        if samplers >= world:
            raise UserError(
                f"--sampler_ranks {samplers} leaves none of the {world} ranks to train. "
                f"Start at least {samplers + 1} with torchrun --nproc-per-node."
            )
        self.rank = rank
        self.world = world
        self.trainers = world - samplers  # they come first
        self.samplers = samplers
        self.is_main = rank == 0
        self.trains = rank < self.trainers
        self.fsdp = fsdp and self.trainers > 1
        self.shards = self.fsdp and self.trains  # this rank holds slices, so a save needs it
        self.last_words: Callable[[], str] = str  # saves the run, if this process must be ended from outside
        self._contact = Contact(rank, world, timeout)
        self._groups: _Groups | None = None
        self._sharding: Sharding | None = None

    @property
    def seconds(self) -> float:
        """The time spent communicating, or waiting to, without FSDP's own exchanges within a pass."""
        return self._contact.seconds

    # ------------------------------------------------------------------------ sharing the work

    def share(self, items: list[_Value]) -> list[_Value]:
        """The items that this rank samples."""
        if self.samplers and self.trains:
            return []
        count = self.samplers or self.world
        place = self.rank - (self.world - count)
        return items[len(items) * place // count : len(items) * (place + 1) // count]

    def gather_rollouts(self, mine: list[Rollout]) -> list[Rollout]:
        """All ranks' rollouts, in order."""
        if self.world == 1:
            return mine
        shares = self.gather(list(map(asdict, mine)))
        return [_as_rollout(record) for share in shares for record in share]

    # ------------------------------------------------------------------------ sending

    def gather(self, value: _Value) -> list[_Value]:
        """The value that each rank has passed, in the ranks' order."""
        if self.world == 1:
            return [value]
        text = json.dumps(value, default=str)
        payload = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        own_size = torch.zeros(self.world, dtype=torch.long)
        own_size[self.rank] = len(payload)
        sizes = self.sum(own_size).tolist()
        padded = nn.functional.pad(payload, (0, max(sizes) - len(payload)))
        received = [torch.empty_like(padded) for _ in sizes]
        self._contact.exchange(dist.all_gather, received, padded)
        return [json.loads(x[:size].numpy().tobytes()) for x, size in zip(received, sizes, strict=True)]

    def from_main(self, value: _Value) -> _Value:
        return self.gather(value)[0]

    def agree_on(self, number: Tensor) -> float:
        """The number as rank 0 has it. Under --fsdp, it is first put together from the trainers' parts."""
        return self.from_main(float(self._gathered(number)))

    def sum(self, tensor: Tensor) -> Tensor:
        if self.world > 1:
            self._contact.exchange(dist.all_reduce, tensor)
        return tensor

    def sum_gradients(self, model: nn.Module) -> None:
        """Add the trainers' gradients up. It is no mean, since the token weights cover all ranks already."""
        grads = []
        for p in model.parameters():
            if p.requires_grad and self.trains:
                if p.grad is None:  # AdamW would skip this parameter, but its momentum must still move it
                    p.grad = torch.zeros_like(p)
                grads.append(p.grad)
        if self.trainers == 1:
            return
        group = self._groups_for(grads).trainers
        if self.trains and not self._sharding:  # FSDP has summed them during backward
            with self._contact.waiting():
                for work in [dist.all_reduce(grad, group=group, async_op=True) for grad in grads]:
                    wait_for(work)

    def send_weights(self, model: nn.Module, to_all: bool = False) -> None:
        """Rank 0 announces the trained tensors by name, dtype and shape, and then broadcasts them.

        They go to the samplers. The other trainers have made the same update themselves.
        """
        to_all = to_all and self.world > 1 and not self.fsdp
        if not (self.samplers or to_all):
            return
        trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        groups = self._groups_for(list(trained.values()))
        own_list = [(name, str(p.dtype).removeprefix("torch."), list(p.shape)) for name, p in trained.items()]
        for name, dtype, shape in self.from_main(own_list if self.is_main else []):
            if name not in trained or list(trained[name].shape) != shape:
                raise UserError(f"rank {self.rank} has no {name} of shape {shape}, which rank 0 sends")
            buffer = self._gathered(trained[name]).to(getattr(torch, dtype))
            receives = not self.is_main and (to_all or not self.trains)
            if self.is_main or receives:
                group = groups.everyone if to_all else groups.samplers
                self._contact.exchange(dist.broadcast, buffer, 0, group=group)
            if receives:
                trained[name].copy_(buffer)

    def _groups_for(self, tensors: list[Tensor]) -> _Groups:
        """They are made at first need, when it is known whether the model is on a GPU."""
        if self._groups is None:
            on_cuda = self.from_main(any(tensor.is_cuda for tensor in tensors))
            everyone = list(range(self.world))
            self._groups = _Groups(
                trainers=self._contact.new_group(everyone[: self.trainers], on_cuda),
                samplers=self._contact.new_group([0, *everyone[self.trainers :]], on_cuda),
                everyone=self._contact.new_group(everyone, on_cuda),
            )
        return self._groups

    # ------------------------------------------------------------------------ --fsdp

    def shard(self, model: Transformer) -> None:
        """Call this once the weights to train are chosen, and before there is an optimizer."""
        if not self.fsdp:
            return
        group = self._groups_for([model.norm.weight]).trainers
        saving_group = self._contact.new_group(list(range(self.trainers)), on_cuda=False)
        if self.trains:
            from plaingrpo.ranks.sharding import Sharding  # only now, since importing FSDP takes a second

            self._sharding = Sharding(model, group, saving_group)

    def _sharding_of(self, thing: Tensor | nn.Module) -> "Sharding | None":
        """There is none for what is whole, such as a teacher model of the user's."""
        return self._sharding if self._sharding and self._sharding.covers(thing) else None

    def deepcopy(self, model: Transformer, shared: dict[int, Any]) -> Transformer:
        """This stands in for copy.deepcopy, which FSDP refuses."""
        sharding = self._sharding_of(model)
        return sharding.sharded_copy(model) if sharding else copy.deepcopy(model, shared)

    def for_sampling(self, model: Transformer) -> Transformer:
        """The model, or a gathered copy if it is sharded and this rank samples."""
        sharding = self._sharding_of(model)
        if not sharding or self.samplers:
            return model
        with self._contact.waiting():
            return sharding.gathered_copy(model)

    def in_step(self, model: Transformer, pieces: Iterable[_Value]) -> Iterator[_Value]:
        """The pieces, each for one pass. A sharded model then makes as many passes as the busiest rank."""
        if not self.fsdp:
            yield from pieces
            return
        pieces = list(pieces)
        most = max(self.gather(len(pieces)))
        yield from pieces
        sharding = self._sharding_of(model)
        if sharding:
            sharding.finish_passes(model, most - len(pieces))

    def _gathered(self, tensor: Tensor) -> Tensor:
        sharding = self._sharding_of(tensor)
        if not sharding:
            return tensor
        with self._contact.waiting():
            return sharding.gathered(tensor)

    def whole(self, tensor: Tensor) -> Tensor:
        """The whole tensor, to save. If it is sharded, every trainer must call this, from any thread."""
        sharding = self._sharding_of(tensor)
        if not sharding:
            return tensor
        with self._contact.waiting(), self._contact.deadline():
            return sharding.gathered_for_saving(tensor)

    def shard_like(self, whole: Tensor, like: Tensor) -> Tensor:
        """For loading: the slice that this rank keeps, if `like` is sharded."""
        sharding = self._sharding_of(like)
        return sharding.slice_like(whole, like) if sharding else whole

    def before_moving_weights(self) -> None:
        """Call it once signals wait. Then all trainers move their slices, or none does."""
        if self.fsdp:
            self.gather(None)

    def can_save_together(self, checkpoint: str) -> bool:
        """When a run ends early: whether every trainer is alive, and ready to write this same checkpoint."""
        return not self.shards or self._contact.all_say(checkpoint, range(self.trainers))

    # ------------------------------------------------------------------------ starting and failing

    def announce(self, error: BaseException) -> BaseException:
        """Before a last save under --fsdp: have the other ranks stop too. Returns the error to raise."""
        if not self.fsdp:
            return error
        if isinstance(error, RuntimeError):  # perhaps from FSDP's own exchange with a rank that is gone
            cause = self._contact.failure_of_another()
            error = UserError(cause) if cause else error
        if not isinstance(error, GeneratorExit):
            self._contact.announce(error)
        return error

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Join the other ranks."""
        if self.world == 1:
            yield
            return
        with self._contact.joined(lambda: self.last_words()):
            yield
            self.gather(None)  # nobody leaves while another rank can still fail


ALONE = Ranks()


@contextmanager
def join_ranks(cfg: Config) -> Iterator[Ranks]:
    """This process's place under torchrun, and its settings for a GPU, for as long as the block lasts."""
    if not isinstance(cfg, Config):  # this is the first thing that `train` does with it
        raise UserError(
            f"expected a plaingrpo.grpo.Config, not a {type(cfg).__name__}. It takes TRL's option names as "
            "keywords, as in Config(model=..., learning_rate=1e-6), and refuses those that we lack."
        )
    rank = int(os.getenv("RANK", "0"))
    world = int(os.getenv("WORLD_SIZE", "1"))
    ranks = Ranks(rank, world, cfg.sampler_ranks, cfg.ddp_timeout, cfg.fsdp)
    if ranks.fsdp and torch.__version__ < _FIRST_TORCH_FOR_FSDP:  # torch compares it as a version
        raise UserError(
            f"--fsdp needs torch {_FIRST_TORCH_FOR_FSDP} or later, and this is {torch.__version__}"
        )
    with gpu_flags(cfg), ranks.joined():
        yield ranks


def _as_rollout(record: Json) -> Rollout:
    turns = [Completion(**turn) for turn in record.pop("turns")]
    return Rollout(turns=turns, **record)
