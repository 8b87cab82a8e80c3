"""The model that `load` returns. Each method here runs a twin, or else the definition that it overrides."""

from typing import Any

from torch import Tensor, nn

from plaingrpo.console import warn
from plaingrpo.fast.block_attention import BlockAttention
from plaingrpo.fast.decoding import stand_ins_for
from plaingrpo.fast.products import StandIn, with_faster_products, with_stand_ins
from plaingrpo.fast.recomputing import is_worth_recomputing, recomputed
from plaingrpo.fast.shared_cache import CachedAttention, SharedCache
from plaingrpo.fast.stepping_aside import edited_definition, touched_layer
from plaingrpo.fast.tiled_head import tiled_logps
from plaingrpo.model import KVCache, ModelConfig, Transformer, _Attention, _Block, _Positions


class FastTransformer(Transformer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(_FastBlock(config, layer) for layer in range(config.num_hidden_layers))
        self.wants_twins = True  # False under --kernels plain
        self._reasons_given: set[str] = set()

    def uses_twins(self) -> bool:
        """This is asked anew at each pass, since a hook can come at any time."""
        if not self.wants_twins:
            return False
        reason = edited_definition() or touched_layer(self)
        if reason and reason not in self._reasons_given:
            self._reasons_given.add(reason)
            _say_why_plain(reason)
        return not reason

    def for_decoding(self) -> Transformer:
        """A twin that samples faster. It copies the weights, so make a new one after each update."""
        return DecodingTwin(self, stand_ins_for(self)) if self.uses_twins() else self

    def _visible(self, position_ids: Tensor, attention_mask: Tensor, cache: KVCache | None) -> Any:
        """In place of the mask, an object that attends. That also tells the layers that the twins are on."""
        if (cache is not None and cache.has_prompts) or not self.uses_twins():
            return super()._visible(position_ids, attention_mask, cache)
        return BlockAttention(self, position_ids, attention_mask)

    def logps(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        if not self.uses_twins():
            return super().logps(hidden, targets, temperature)
        return tiled_logps(hidden / temperature, self.lm_head.weight, targets)


class DecodingTwin(FastTransformer):
    """The model for sampling: the same blocks, on the shared cache, and with stand-ins for some layers."""

    def __init__(self, model: Transformer, stand_ins: dict[nn.Module, StandIn]) -> None:
        vars(self).update(vars(with_stand_ins(model, stand_ins)))
        self.original = [model]  # in a list, so that it is no submodule

    def uses_twins(self) -> bool:
        return True  # `for_decoding` has asked, and asking at each token would take time

    def for_decoding(self) -> Transformer:
        return self

    def new_cache(self, rows: int, length: int) -> KVCache:
        return SharedCache(self, rows, length)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: KVCache | None = None,
        **images: list[Tensor],
    ) -> Tensor:
        if not isinstance(cache, SharedCache) or not cache.has_prompts or position_ids is None:
            return super().forward(input_ids, position_ids, attention_mask, cache, **images)
        input_ids, position_ids = cache.to_slots(input_ids, position_ids)
        return cache.from_slots(super().forward(input_ids, position_ids, cache=cache))

    def _visible(self, position_ids: Tensor, attention_mask: Tensor, cache: KVCache | None) -> Any:
        if isinstance(cache, SharedCache) and cache.has_prompts:
            return cache.attention(self.bfloat16_compute)
        return super()._visible(position_ids, attention_mask, cache)

    def logps(self, hidden: Tensor, targets: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        return self.original[0].logps(hidden, targets, temperature)


def for_decoding_in_place(model: Transformer) -> Transformer:
    """A twin that copies no weights, where memory matters more than time."""
    has_twins = isinstance(model, FastTransformer) and model.uses_twins()
    return DecodingTwin(model, {}) if has_twins else model


class _FastBlock(_Block):
    def __init__(self, c: ModelConfig, layer: int) -> None:
        super().__init__(c, layer)
        self.self_attn = _FastAttention(c, layer)

    def forward(self, x: Tensor, positions: _Positions, cache: KVCache | None) -> Tensor:
        visible: Any = positions.visible
        if not isinstance(visible, BlockAttention) or cache is not None:
            return super().forward(x, positions, cache)
        block = with_faster_products(self, x)
        if is_worth_recomputing(x, visible.model):
            return recomputed(_Block.forward, block, x, positions, None)
        return _Block.forward(block, x, positions, None)


class _FastAttention(_Attention):
    def _rotate(self, x: Tensor, positions: _Positions) -> Tensor:
        visible: Any = positions.visible
        if isinstance(visible, CachedAttention):
            return visible.rotate(x, positions.cos, positions.sin)
        return super()._rotate(x, positions)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, positions: _Positions, cache: KVCache | None
    ) -> Tensor:
        visible: Any = positions.visible
        if isinstance(visible, Tensor):
            return super()._attend(q, k, v, positions, cache)
        if cache is not None:
            k, v = cache.store(self.layer, k, v, positions.ids)
        return visible.attend(self.layer, q, k, v)


def _say_why_plain(reason: str) -> None:
    warn(f"{reason}, so the fast twins step aside. The plain definitions take more time and memory.")


def build(config: ModelConfig, wants_twins: bool) -> Transformer:
    """A new model. An edit to a constructor must act too, so any edit makes it a plain one for good."""
    if not wants_twins:
        return Transformer(config)
    reason = edited_definition()
    if reason:
        _say_why_plain(reason)
        return Transformer(config)
    return FastTransformer(config)


def switch_twins(model: Transformer, wanted: bool) -> None:
    """Turn the twins on or off in a model that exists already."""
    if isinstance(model, FastTransformer):
        model.wants_twins = wanted
    elif wanted:
        _say_why_plain(edited_definition() or "the model is a plain one, not one from `load`")
