"""The twin of `Transformer._visible` and `_Attention._attend`, on packs.

The definition compares every token of a pack with every other, though most pairs are hidden from each
other. Here the tokens are cut into equal blocks, and a block gets only the keys that it may need: its own
tokens, and those that its first token sees.

Shapes as in model.py. S = H / K query heads share a key head; they go in as further queries of that head.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from plaingrpo.model import Transformer, sequences

_CALLS = 3  # blocks that need about as many keys share a call, however many sequences there are
_BLOCKS_IN_A_SEQUENCE = 6  # roughly, in the longest. Fewer would waste more pairs; more would copy more keys
_QUERY_MULTIPLE = 32  # sizes that suit PyTorch's kernels
_KEY_MULTIPLE = 16
# All but cuDNN's, which builds a plan for each new shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Call(NamedTuple):
    queries: Tensor  # [blocks, K, S × size] indices into q, seen as [B × H × T, D]
    keys: Tensor  # [blocks, K, keys] indices into k and v, seen as [B × K × T, D]
    mask: Tensor  # [blocks, 1, S × size, keys] 0 or -∞, to add to the scores


class BlockAttention:
    """The plan for one forward pass. Tokens are numbered through all B packs."""

    def __init__(self, model: Transformer, position_ids: Tensor, attention_mask: Tensor) -> None:
        self.model = model
        B, self._T = position_ids.shape
        count = B * self._T
        runs = _runs(position_ids, attention_mask)

        # Token i sees token j if j <= i <= last_reader[j]. Padding is read by itself alone.
        last_reader = list(range(count))
        for context, run in runs:
            for token in context + run:
                last_reader[token] = run[-1]

        longest = max((len(context) + len(run) for context, run in runs), default=0)
        size = _QUERY_MULTIPLE * max(1, longest // (_QUERY_MULTIPLE * _BLOCKS_IN_A_SEQUENCE))
        size = min(size, math.ceil(count / _CALLS))
        keys = _keys_of_blocks(runs, count, size)
        by_keys = torch.tensor([len(needed) for needed in keys]).argsort(stable=True)
        is_real = attention_mask.flatten().bool()
        readers = torch.tensor(last_reader, device=model.device)
        self._calls = [
            self._plan_call(blocks.tolist(), keys, size, readers, is_real)
            for blocks in by_keys.tensor_split(min(_CALLS, len(keys)))
        ]

        # Where each query's result will stand among the calls' outputs, which are [blocks, H, size, D].
        H = model.config.num_attention_heads
        tokens = torch.arange(count, device=model.device)[:, None]
        heads = torch.arange(H, device=model.device)
        places = by_keys.argsort().to(model.device)[tokens // size]
        self._back = ((places * H + heads) * size + tokens % size).flatten()

    def _plan_call(
        self, blocks: list[int], keys: list[list[int]], size: int, last_reader: Tensor, is_real: Tensor
    ) -> _Call:
        H = self.model.config.num_attention_heads
        K = self.model.config.num_key_value_heads
        width = _KEY_MULTIPLE * math.ceil(max(len(keys[block]) for block in blocks) / _KEY_MULTIPLE)
        j = last_reader.new_tensor([keys[block] + [-1] * (width - len(keys[block])) for block in blocks])
        i = last_reader.new_tensor(blocks)[:, None] * size + torch.arange(size, device=j.device)
        i = i.clamp(max=len(last_reader) - 1)  # the last block repeats its last token

        query = i[:, :, None]
        key = j[:, None, :]
        visible = (key >= 0) & (key <= query) & (query <= last_reader[key])  # [blocks, size, keys]
        visible &= is_real[query] | (key == query)
        mask = torch.where(visible, 0.0, -math.inf).to(self.model.compute_dtype)
        queries = self._in_every_head(i, H).view(len(blocks), K, -1)
        return _Call(queries, self._in_every_head(j.clamp(min=0), K), mask.repeat(1, H // K, 1)[:, None])

    def _in_every_head(self, tokens: Tensor, heads: int) -> Tensor:
        """From tokens [blocks, n], their indices [blocks, heads, n] in a tensor [B × heads × T, D]."""
        b = tokens[:, None, :] // self._T
        t = tokens[:, None, :] % self._T
        head = torch.arange(heads, device=tokens.device)[:, None]
        return (b * heads + head) * self._T + t

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        B, H, T, D = q.shape
        q, k, v = (x.type_as(v).reshape(-1, D) for x in (q, k, v))
        outputs = []
        with sdpa_kernel(_BACKENDS):
            for queries, keys, mask in self._calls:
                out = F.scaled_dot_product_attention(_take(q, queries), _take(k, keys), _take(v, keys), mask)
                outputs.append(out.reshape(-1, D))
        return torch.cat(outputs).index_select(0, self._back).view(B, T, H, D).transpose(1, 2)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """x[index], but with a faster backward."""
    return x.index_select(0, index.flatten()).view(*index.shape, -1)


def _runs(position_ids: Tensor, attention_mask: Tensor) -> list[tuple[list[int], list[int]]]:
    """Each (context, run) of all packs."""
    B, T = position_ids.shape
    positions = position_ids.flatten().tolist()
    is_real = attention_mask.flatten().tolist()
    packs = [[token for token in range(b * T, (b + 1) * T) if is_real[token]] for b in range(B)]
    return [pair for live in packs for pair in sequences(positions, live)]


def _keys_of_blocks(runs: list[tuple[list[int], list[int]]], count: int, size: int) -> list[list[int]]:
    earlier: dict[int, list[int]] = {}  # for each block, what its first real token sees
    for context, run in runs:
        for n, token in enumerate(run):
            if token // size not in earlier:
                earlier[token // size] = context + run[:n]
    own = [list(range(start, min(start + size, count))) for start in range(0, count, size)]
    return [earlier.get(block, []) + tokens for block, tokens in enumerate(own)]
