"""The twin of `KVCache`. It holds each prompt once, and in each slot only the tokens that follow the prompt.

Shapes as in model.py, with P tokens in the longest prompt. S = H / K query heads share a key head.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plaingrpo.model import KVCache, Transformer, sequences

_GROWTH = 32  # slots grow by this many tokens at a time


class SharedCache(KVCache):
    """It serves the sampler alone: the first `select` deals the prompts out, and later ones drop sequences.

    A dropped sequence keeps its slot, for an episode's next turn. That slot moves behind those in use.
    """

    def __init__(self, model: Transformer, rows: int, length: int) -> None:
        super().__init__(model, rows, length)
        self._device = model.device
        self._dtype = model.norm.weight.dtype  # never bfloat16, in which the scores would be too coarse
        self._K = model.config.num_key_value_heads
        self._prompts: dict[int, Tensor] = {}  # for each layer, keys and values [2, prompts × K, P, D]
        self._own: dict[int, Tensor] = {}  # and [2, slots, K, capacity, D]
        self._live: list[int] = []  # the sequences that are not dropped; none before they are dealt

    @property
    def has_prompts(self) -> bool:
        return bool(self._prompts)

    def store(self, layer: int, k: Tensor, v: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.stack([k, v]).to(self._dtype)  # [2, B, K, T, D]
        if layer in self._prompts:
            places = self._places[:, None, :, None].expand_as(new)
            own = self._own[layer][:, : len(k)].scatter_(3, places, new)
            return own[0], own[1]
        if not self._prompts:
            self._find_prompts(position_ids)
        tokens = new.transpose(2, 3).flatten(1, 2)  # [2, B × T, K, D]
        prompts = tokens[:, self._paths].transpose(2, 3)  # [2, prompts, K, P, D]
        self._prompts[layer] = prompts.contiguous().flatten(1, 2)
        self._own[layer] = new.new_zeros(2, len(self._paths), self._K, 0, k.shape[3])
        return k, v

    def _find_prompts(self, position_ids: Tensor) -> None:
        positions = position_ids.flatten().tolist()
        paths = [context + run for context, run in sequences(positions, range(len(positions)))]
        longest = max(map(len, paths))
        self._paths = position_ids.new_tensor([path + [0] * (longest - len(path)) for path in paths])
        self._starts = position_ids.new_tensor([[len(path)] for path in paths])  # of each slot's own tokens
        self._prompt_of = list(range(len(paths)))  # each slot
        self._slot_of = list(range(len(paths)))  # each sequence

    # ------------------------------------------------------------------------ which sequence is where

    def select(self, rows: list[int]) -> None:
        if not self._live:
            return self.deal(rows)
        self._live = [self._live[n] for n in rows]
        self._move_live_to_front()
        self._live_slots = self._starts.new_tensor([self._slot_of[n] for n in self._live])

    def deal(self, sources: list[int]) -> None:
        """Begin anew, with sequence n as a copy of sequence `sources[n]`, even if that one was dropped."""
        slots = [self._slot_of[source] for source in sources]
        index = self._starts.new_tensor(slots)
        for layer, own in self._own.items():
            self._own[layer] = own.index_select(1, index)
        self._starts = self._starts[index]
        self._prompt_of = [self._prompt_of[slot] for slot in slots]
        self._slot_of = list(range(len(slots)))
        self._live = list(range(len(slots)))
        self._live_slots = self._starts.new_tensor(self._live)
        self._longest = 0  # no slot has more tokens of its own; 0 until that is known
        self._use_first(len(slots))

    def _move_live_to_front(self) -> None:
        """It swaps slots, so as to copy as few as can be."""
        count = len(self._live)
        taken = {self._slot_of[n] for n in self._live}
        gaps = [slot for slot in range(count) if slot not in taken]
        stragglers = [slot for slot in sorted(taken) if slot >= count]
        swapped = dict(zip(gaps + stragglers, stragglers + gaps, strict=True))
        to = self._starts.new_tensor(list(swapped))
        source = self._starts.new_tensor(list(swapped.values()))
        for own in self._own.values():
            own[:, to] = own[:, source]
        self._starts[to] = self._starts[source]
        self._prompt_of = [self._prompt_of[swapped.get(slot, slot)] for slot in range(len(self._prompt_of))]
        self._slot_of = [swapped.get(slot, slot) for slot in self._slot_of]
        self._use_first(count)

    def _use_first(self, count: int) -> None:
        """Compute these slots from now on. Sort their key heads by the prompt's head that each reads.

        Then one product serves all readers of a prompt. The lists of readers are padded to one length.
        """
        readers: list[list[int]] = [[] for _ in range(len(self._paths) * self._K)]
        for head in range(count * self._K):
            slot, k = divmod(head, self._K)
            readers[self._prompt_of[slot] * self._K + k].append(head)
        most = max(map(len, readers))
        order = [head for heads in readers for head in heads + [0] * (most - len(heads))]
        place = {head: n * most + m for n, heads in enumerate(readers) for m, head in enumerate(heads)}
        self._by_prompt = self._starts.new_tensor(order)
        self._by_slot = self._starts.new_tensor([place[head] for head in range(count * self._K)])

    # ------------------------------------------------------------------------ a forward pass

    def to_slots(self, input_ids: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Make room for the live sequences' new tokens. Returns the inputs in the order of their slots."""
        live = self._live_slots
        # A sequence may go on from the middle of a prompt, if its own prompt is the beginning of another.
        starts = self._starts[live].minimum(position_ids[:, :1])
        self._starts[live] = starts
        order = live.argsort()
        self._places = (position_ids - starts)[order]  # [B, T], in the slots
        # Counting the tokens spares a read from the device at each pass.
        self._longest = self._longest + input_ids.shape[1] if self._longest else int(self._places.max()) + 1
        if self._longest > self._capacity:
            more = _GROWTH * math.ceil(self._longest / _GROWTH) - self._capacity
            for layer, own in self._own.items():
                self._own[layer] = F.pad(own, (0, 0, 0, more))
        return input_ids[order], position_ids[order]

    def from_slots(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self._live_slots)

    @property
    def _capacity(self) -> int:
        return next(iter(self._own.values())).shape[3]

    def attention(self, in_bfloat16: bool) -> "CachedAttention":
        """The plan for a forward pass on what `to_slots` returned."""
        B, T = self._places.shape
        P = self._paths.shape[1]
        in_prompt = torch.arange(P, device=self._device) < self._starts[:B, :, None]
        in_own = torch.arange(self._capacity, device=self._device) <= self._places[:, :, None]
        visible = torch.cat([in_prompt.expand(B, T, P), in_own], 2)
        mask = torch.where(visible, 0.0, -math.inf)[:, None]
        return CachedAttention(self._prompts, self._by_prompt, self._by_slot, mask, in_bfloat16)


@dataclass
class CachedAttention:
    """Attention to a prompt's keys and a slot's own, with one softmax over both."""

    _prompts: dict[int, Tensor]
    _by_prompt: Tensor
    _by_slot: Tensor
    _mask: Tensor  # [B, 1, T, P + capacity] 0 or -∞, to add to the scores
    _in_bfloat16: bool  # the model computes so
    _pairs: list[Tensor] | None = None

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """RoPE in two operations, as a (cos, sin) + b (-sin, cos). All layers share those two pairs."""
        self._pairs = self._pairs or [torch.stack([cos, sin], 3), torch.stack([-sin, cos], 3)]
        a, b = x.unflatten(3, (2, 1, -1)).unbind(3)
        return torch.addcmul(a * self._pairs[0], b, self._pairs[1]).flatten(3)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """k and v [B, K, capacity, D] are the slots' own."""
        B, H, T, D = q.shape
        prompt_keys, prompt_values = self._prompts[layer]
        keys = k.flatten(0, 1)  # [B × K, capacity, D]
        values = v.flatten(0, 1)
        q = q.to(k.dtype).reshape(len(keys), -1, D)  # [B × K, S × T, D]
        P = prompt_keys.shape[1]

        with torch.autocast(q.device.type, enabled=False) if self._in_bfloat16 else nullcontext():
            scores = torch.cat([self._times_prompts(q, prompt_keys.mT), q.bmm(keys.mT)], 2)
            scores = self._mask.add(scores.view(B, H, T, -1), alpha=D**-0.5).view_as(scores)
            weights = scores.softmax(2)
            mixed = self._times_prompts(weights[:, :, :P], prompt_values).baddbmm(weights[:, :, P:], values)
        return mixed.view(B, H, T, D)

    def _times_prompts(self, x: Tensor, prompts: Tensor) -> Tensor:
        """Each of x [B × K, n, a] times its own prompt's matrix, among prompts [prompts × K, a, b]."""
        _, n, a = x.shape
        together = x.index_select(0, self._by_prompt).view(len(prompts), -1, a)
        return together.bmm(prompts).view(-1, n, prompts.shape[2]).index_select(0, self._by_slot)
