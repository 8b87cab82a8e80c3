"""One decoder for Llama, SmolLM2, Qwen2 and Qwen3, under Hugging Face's parameter names.

First comes the usual decoder: RMSNorm, rotary positions, grouped-query attention and SwiGLU. Three
sections follow, with what GRPO needs beside it:

- Packed attention, so that one row can hold many sequences, and a group can share its prompt.
- The KV cache, for sampling.
- The tiled head, which scores any number of tokens with a bounded number of logits in memory.

Shapes: B rows, T tokens a row, C hidden size, H query heads, K key/value heads, D head size, V vocabulary.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q [B,T,H,D], k and v [B,T,K,D] -> [B,T,H,D]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The sizes and switches of a decoder, mostly under their names in config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None  # with "rope_type" either "linear" or "llama3"
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    layers_without_rope: tuple[int, ...] = ()
    pad_token_id: int | None = None


# ---------------------------------------------------------------------------- the decoder


class _Block(nn.Module):
    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.self_attn = _Attention(c)
        self.post_attention_layernorm = nn.RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.mlp = _MLP(c)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: _Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, attend)
        out: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return out


class _Attention(nn.Module):
    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        C, H, K, D = c.hidden_size, c.num_attention_heads, c.num_key_value_heads, c.head_dim
        self.heads = (-1, D)
        self.q_proj = nn.Linear(C, H * D, c.qkv_bias)
        self.k_proj = nn.Linear(C, K * D, c.qkv_bias)
        self.v_proj = nn.Linear(C, K * D, c.qkv_bias)
        self.o_proj = nn.Linear(H * D, C, c.o_bias)
        self.q_norm = nn.RMSNorm(D, c.rms_norm_eps) if c.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(D, c.rms_norm_eps) if c.qk_norm else nn.Identity()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: _Attend) -> Tensor:
        """`attend` is causal attention, softmax(q kᵀ / √D) v, on a packed row or on the cache."""
        q, k, v = (proj(x).unflatten(-1, self.heads) for proj in (self.q_proj, self.k_proj, self.v_proj))
        q = _rotate(self.q_norm(q.type_as(x)), cos, sin).type_as(v)  # the casts matter only in bfloat16
        k = _rotate(self.k_norm(k.type_as(x)), cos, sin).type_as(v)
        out: Tensor = self.o_proj(attend(q, k, v).flatten(2))
        return out


class _MLP(nn.Module):
    def __init__(self, c: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(c.hidden_size, c.intermediate_size, c.mlp_bias)
        self.up_proj = nn.Linear(c.hidden_size, c.intermediate_size, c.mlp_bias)
        self.down_proj = nn.Linear(c.intermediate_size, c.hidden_size, c.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return out


def _rotation(c: ModelConfig, position_ids: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """RoPE's cosines and signed sines, each [B, T, 1, D]. Never in bfloat16, which rounds 257 to 256."""
    exponents = torch.arange(0, c.head_dim, 2, dtype=dtype, device=position_ids.device) / c.head_dim
    frequency = 1.0 / c.rope_theta**exponents
    if scaling := c.rope_scaling:
        kept: Tensor | float = 0.0  # linear scaling slows every frequency; llama3 keeps the fast ones
        if scaling["rope_type"] == "llama3":
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            turns = scaling["original_max_position_embeddings"] * frequency / (2 * math.pi)
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequency = kept * frequency + (1 - kept) * frequency / scaling["factor"]
    angle = position_ids[:, :, None, None] * frequency
    cos, sin = angle.cos(), angle.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: turn each pair of coordinates (j, j + D/2) by an angle that grows with the position."""
    return (x * cos).addcmul_(x.roll(x.shape[-1] // 2, -1), sin)


class Transformer(nn.Module):
    """The decoder. It returns hidden states: `lm_head` makes logits of them, and `logps` log-probs."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.bfloat16_compute = False  # norms, RoPE, the residual stream and the head keep full precision
        self.activation_checkpointing = False
        # As in transformers, lookups give the pad token's row no gradient. That is not the true gradient.
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(_Block(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.embed_tokens.weight
        self.vision: nn.Module | None = None  # writes pictures into the embeddings; see plaingrpo/models/

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: "KVCache | None" = None,
        **images: list[Tensor],
    ) -> Tensor:
        """Hidden states [B, T, C] from inputs of shape [B, T].

        `position_ids` decide who attends to whom (see `sequences`), and `attention_mask` only marks padding.
        `images` are `pixel_values` and `image_grid_thw`, with one tensor for each sequence.
        """
        if cache is not None and (position_ids is None or attention_mask is not None):
            raise ValueError("with a cache, give position_ids and no attention_mask: pack instead of padding")
        if images and self.vision is None:
            raise ValueError(f"this text-only model cannot take {', '.join(images)}")
        if position_ids is None:
            real = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
            position_ids = (real.cumsum(1) - 1).clamp(min=0)
        if cache:
            attend = cache._attend(position_ids)
        else:
            attend = _PackedAttention(self, position_ids, attention_mask)

        with torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16_compute else nullcontext():
            x = self.embed_tokens(input_ids)
            if images and self.vision:
                x = self.vision(x, input_ids, position_ids, attention_mask, **images)
            cos, sin = _rotation(self.config, position_ids, x.dtype)
            for layer, block in enumerate(self.layers):
                if self.activation_checkpointing:
                    block = partial(checkpoint, block, use_reentrant=False)  # type: ignore[assignment]
                turn = (cos**0, sin * 0) if layer in self.config.layers_without_rope else (cos, sin)  # by 0°
                x = block(x, *turn, partial(attend, layer))
        hidden: Tensor = self.norm(x)
        return hidden

    def logps(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """log softmax(lm_head(hidden) / temperature)[targets], and the entropy. [n, C] and [n] -> two [n]."""
        inputs = hidden / temperature, self.lm_head.weight, targets, F.linear
        return _TiledLogps.apply(*inputs)  # type: ignore[no-untyped-call, no-any-return]

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bfloat16_compute else self.norm.weight.dtype


# ---------------------------------------------------------------------------- packed attention


def sequences(positions: list[int], live: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Cut a row into runs of rising positions. Yields (the earlier tokens that a run sees, the run).

    The one rule: token j is visible to a later token i when j's position is below every position in (j, i].

        positions 0 1 2 0 1     two packed sequences     ([], [0, 1, 2]) and ([], [3, 4])
        positions 0 1 2 3 2 3   a prompt, two replies    ([], [0, 1, 2, 3]) and ([0, 1], [4, 5])

    `live` lists the tokens that are not padding.
    """
    starts = [n for n, i in enumerate(live) if n == 0 or positions[i] <= positions[live[n - 1]]]
    visible: list[int] = []
    for start, end in zip(starts, [*starts[1:], len(live)], strict=False):
        run = list(live[start:end])
        context = visible[: bisect_left(visible, positions[run[0]], key=positions.__getitem__)]
        yield context, run
        visible = context + run


class _PackedAttention:
    """Attention on packed rows, at a cost that follows the sequences' lengths and not the square of the pack.

    The tokens are cut into equal blocks. A block needs its own keys, and those that its first token sees.
    The H / K query heads that share a key head go in as further queries, so their keys are read once.
    """

    CALLS = 3  # blocks that need about as many keys share a call, however many sequences there are

    def __init__(self, model: Transformer, position_ids: Tensor, attention_mask: Tensor | None) -> None:
        (B, T), positions = position_ids.shape, position_ids.flatten().tolist()
        real = [1] * (B * T) if attention_mask is None else attention_mask.flatten().tolist()
        rows = ([i for i in range(row * T, (row + 1) * T) if real[i]] for row in range(B))
        self.paths = [context + run for live in rows for context, run in sequences(positions, live)]
        last_reader = {j: path[-1] for path in self.paths for j in path}
        last = torch.tensor([last_reader.get(j, j) for j in range(B * T)])  # i sees j if j <= i <= last[j]

        longest = max(map(len, self.paths), default=0)  # multiples of 32 and 16 suit the kernels
        size = min(32 * max(1, longest // 192), math.ceil(B * T / self.CALLS))
        tokens, starts = torch.arange(B * T), torch.arange(0, B * T, size)[:, None]
        needed = (tokens < starts + size) & (last >= starts)  # [blocks, tokens]
        order, device = needed.sum(1).argsort(stable=True), position_ids.device
        sharing = model.config.num_attention_heads // model.config.num_key_value_heads
        self.calls: list[tuple[Tensor, Tensor, Tensor]] = []
        for blocks in order.tensor_split(min(self.CALLS, len(order))):
            # The needed keys come first. Others fill the row up, and the mask hides them.
            width = 16 * math.ceil(needed[blocks].sum(1).max() / 16)
            keys = (~needed[blocks]).byte().argsort(stable=True)[:, :width]
            i = (starts[blocks] + torch.arange(size)).clamp(max=B * T - 1).to(device)  # [blocks, size]
            j, until = keys.to(device), last[keys].to(device)  # [blocks, keys]
            visible = (j[:, None] <= i[..., None]) & (i[..., None] <= until[:, None])
            mask = torch.where(visible, 0.0, -math.inf).to(model.compute_dtype)
            self.calls.append((i, j, mask.repeat_interleave(sharing, 1)[:, None]))
        back = order.argsort()[tokens // size] * size + tokens % size  # where each token's result will stand
        self.back = back.to(device)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        def take(x: Tensor, index: Tensor) -> Tensor:  # the tokens [blocks, n] of x, as [blocks, K, -1, D]
            taken = x.flatten(0, 1).index_select(0, index.flatten())
            return taken.view(len(index), -1, *k.shape[2:]).transpose(1, 2)

        queries = q.unflatten(2, (k.shape[2], -1)).transpose(2, 3).contiguous()  # [B, T, H / K, K, D]
        outputs = []
        for i, j, mask in self.calls:
            out = F.scaled_dot_product_attention(take(queries, i), take(k, j), take(v, j), mask)
            outputs.append(out.transpose(1, 2).reshape(-1, *queries.shape[2:]))
        return torch.cat(outputs).index_select(0, self.back).transpose(1, 2).reshape(q.shape)


# ---------------------------------------------------------------------------- the KV cache


class KVCache:
    """Keys and values on two levels: each prompt's once, and for each row those of its own later tokens.

    The first forward pass brings the prompts, which may be packed: row n goes on from the n-th sequence.
    Later passes bring new tokens for the first B rows. `length` is the positions that a row may need.
    """

    def __init__(self, model: Transformer, rows: int, length: int) -> None:
        c, self._model, self._length = model.config, model, length
        empty = model.norm.weight.new_zeros(2, rows, c.num_key_value_heads, 0, c.head_dim)
        self._own = [empty] * c.num_hidden_layers  # each [2, rows, K, capacity, D], and it grows as needed
        self._used = 0  # no row has more tokens of its own; kept here so that we never wait for a GPU
        self._prompts: list[Tensor] = []  # for each layer [2, prompts, K, longest prompt, D]
        self._prompt_of = [0] * rows
        self._starts = torch.zeros(rows, 1, dtype=torch.long, device=model.device)  # of the rows' own tokens
        self._seating: tuple[Tensor, Tensor] | None = None

    def select(self, rows: list[int]) -> None:
        """Make row n a copy of `rows[n]`. This hands a prompt to its group, and moves finished rows back."""
        moves = [(n, row) for n, row in enumerate(rows) if n != row]
        to, of = torch.tensor(moves, dtype=torch.long, device=self._starts.device).view(-1, 2).T
        for own in self._own:
            own[:, to] = own[:, of]
        self._starts[to] = self._starts[of]
        self._prompt_of[: len(rows)] = [self._prompt_of[row] for row in rows]
        self._seating = None

    def _attend(self, position_ids: Tensor) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        return self._extend(position_ids) if self._prompts else self._prefill(position_ids)

    def _prefill(self, position_ids: Tensor) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        packed = _PackedAttention(self._model, position_ids, None)
        lengths = [len(path) for path in packed.paths]
        index = position_ids.new_tensor([path + [0] * (max(lengths) - len(path)) for path in packed.paths])
        self._prompt_of[: len(lengths)] = range(len(lengths))
        self._starts[: len(lengths), 0] = position_ids.new_tensor(lengths)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            kv = torch.stack([k, v]).flatten(1, 2)[:, index].transpose(2, 3)
            self._prompts.append(kv.to(self._own[0].dtype).contiguous())
            return packed(layer, q, k, v)

        return attend

    def _seats(self, B: int) -> tuple[Tensor, Tensor]:
        """Seat the B × K heads of the first rows, each at a table with those that read the same prompt keys.

        Returns who sits in each seat, and each one's seat.
        """
        _, prompts, K, _, _ = self._prompts[0].shape
        if self._seating is None or len(self._seating[1]) != B * K:
            tables: list[list[int]] = [[] for _ in range(prompts * K)]
            for head in range(B * K):
                tables[self._prompt_of[head // K] * K + head % K].append(head)
            size = max(map(len, tables))
            heads = [head for table in tables for head in table + [0] * (size - len(table))]  # 0 if empty
            seats = {head: n * size + s for n, table in enumerate(tables) for s, head in enumerate(table)}
            tensor = self._starts.new_tensor
            self._seating = tensor(heads), tensor([seats[head] for head in range(B * K)])
        return self._seating

    def _extend(self, position_ids: Tensor) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        (B, T), device, P = position_ids.shape, position_ids.device, self._prompts[0].shape[3]
        self._used += T
        if (lacking := self._used - self._own[0].shape[3]) > 0:
            more = max(lacking, min(32, self._length - P))  # in steps, so that there are few shapes
            for layer, own in enumerate(self._own):
                self._own[layer] = F.pad(own, (0, 0, 0, more))
        # A row may go on from the middle of a prompt, if its own prompt is the beginning of another.
        self._starts[:B] = starts = self._starts[:B].minimum(position_ids[:, :1])
        slots, rows = position_ids - starts, torch.arange(B, device=device)[:, None]
        by_seat, by_head = self._seats(B)
        autocasts = self._model.bfloat16_compute
        in_prompt = (torch.arange(P, device=device) < starts)[:, None].expand(B, T, P)
        in_own = torch.arange(self._own[0].shape[3], device=device) <= slots[..., None]
        mask = torch.where(torch.cat([in_prompt, in_own], 2), 0.0, -math.inf)[:, None]  # [B, 1, T, keys]

        def with_prompts(x: Tensor, shared: Tensor) -> Tensor:
            """Each x [B × K, n, a] times its prompt's [a, b], which is read once for the whole table."""
            product = x.index_select(0, by_seat).view(shared.shape[0], -1, x.shape[2]).bmm(shared)
            return product.view(-1, x.shape[1], shared.shape[2]).index_select(0, by_head)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            own, (K, D) = self._own[layer], k.shape[2:]
            own[:, rows, :, slots] = torch.stack([k, v], 2).type_as(own)
            keys, values = own[:, :B].flatten(1, 2).unbind()  # each [B × K, capacity, D]
            prompt_keys, prompt_values = self._prompts[layer].flatten(1, 2).unbind()
            # The query heads that share a key head go in as further queries: [B × K, H / K × T, D].
            q = (q.type_as(own) / D**0.5).transpose(1, 2).reshape(B * K, -1, D)
            with torch.autocast(device.type, enabled=False) if autocasts else nullcontext():
                scores = torch.cat([with_prompts(q, prompt_keys.mT), q.bmm(keys.mT)], 2)
                scores.view(B, -1, *mask.shape[2:]).add_(mask)
                p = scores.softmax(2)
                out = with_prompts(p[..., :P], prompt_values).baddbmm(p[..., P:], values)
            return out.view(B, -1, T, D).transpose(1, 2)

        return attend


# ---------------------------------------------------------------------------- the tiled head

_VOCAB_TILE = 2048  # logits are made for this many vocabulary entries at a time, to fit a CPU's cache
_MANY_LOGITS = 2**26  # at most this many are kept for backward, and a GPU is fastest on tiles of this size


class _TiledLogps(torch.autograd.Function):
    """The log-prob z_y - logsumexp(z) and the entropy logsumexp(z) - E[z], where z = h Wᵀ are the logits.

    z [n, V] would be the largest tensor in training. So it is made for a tile of the vocabulary at a time.
    Backward makes again the tiles that there was no room to keep. `linear` is F.linear, or a faster product.
    """

    @staticmethod
    def forward(ctx: Any, h: Tensor, W: Tensor, y: Tensor, linear: Any) -> tuple[Tensor, Tensor]:
        ctx.linear, ctx.kept = linear, []
        ctx.tile = max(_VOCAB_TILE, 0 if h.is_cpu else _MANY_LOGITS // max(1, len(h)) // 64 * 64)
        log_sums, means, made = [], [], 0  # the lists have an entry for each tile
        scratch = h.new_empty(len(h), min(ctx.tile, len(W)))  # a new one for each tile would fragment memory
        for tile in W.split(ctx.tile):
            z = linear(h, tile)
            top = z.amax(1)
            e = torch.exp(z.sub_(top[:, None]), out=scratch[:, : len(tile)])
            total = e.sum(1)
            log_sums.append(top + total.log())
            means.append(top + e.mul_(z).sum(1) / total)
            made += z.numel()
            if ctx.needs_input_grad[0] and made <= _MANY_LOGITS:
                ctx.kept.append(z.add_(top[:, None]))
        by_tile = torch.stack(log_sums)
        log_sum = by_tile.logsumexp(0)
        entropy = (by_tile.softmax(0) * (log_sum - torch.stack(means))).sum(0)
        ctx.save_for_backward(h, W, y, log_sum, entropy)
        ctx.set_materialize_grads(False)  # an unused output then has the gradient None, and costs nothing
        return (h * W[y]).sum(1) - log_sum, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, Tensor | None, None, None]:
        dW = torch.zeros_like(ctx.saved_tensors[1]) if ctx.needs_input_grad[1] else None
        return _TiledLogps.gradient(ctx, dW, *grads), dW, None, None

    @staticmethod
    def gradient(ctx: Any, dW: Tensor | None, d_logp: Tensor | None, d_entropy: Tensor | None) -> Tensor:
        """Adds W's gradient to dW, and returns h's."""
        # With p = softmax(z): d log p_y / dz = onehot(y) - p, and d entropy / dz = -p (log p + entropy).
        h, W, y, log_sum, entropy = ctx.saved_tensors
        g = (torch.zeros_like(log_sum) if d_logp is None else d_logp)[:, None]
        dh: Tensor = g * W[y]
        for start in range(0, len(W), ctx.tile):
            tile = slice(start, start + ctx.tile)
            z = ctx.kept.pop(0) if ctx.kept else ctx.linear(h, W[tile])
            log_p = z.sub_(log_sum[:, None])
            factor = g if d_entropy is None else g + d_entropy[:, None] * (log_p + entropy[:, None])
            dz = log_p.exp_().mul_(-factor)
            dh += ctx.linear(dz, W[tile].T)
            if dW is not None:
                dW[tile].add_(ctx.linear(dz.T, h.T))
        if dW is not None:
            dW.index_add_(0, y, g * h)
        return dh
