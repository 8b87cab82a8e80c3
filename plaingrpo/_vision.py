"""SmolVLM's vision tower and connector (Idefics3), under Hugging Face's parameter names.

Shapes: I tiles, P patches in a tile, E tower width, C decoder width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from plaingrpo import UserError
from plaingrpo.model import _Linear

_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
}
_DEFAULTS |= {"image_size": 224, "patch_size": 32}  # transformers leaves these out of a saved config
_PATCHES_AT_ONCE = 4096


class _Layer(nn.Module):
    def __init__(self, c: dict[str, Any]) -> None:
        super().__init__()
        E, inner, eps = c["hidden_size"], c["intermediate_size"], c.get("layer_norm_eps", 1e-6)
        self.heads = c["num_attention_heads"]
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(E, eps), nn.LayerNorm(E, eps)
        self.self_attn = nn.ModuleDict({f"{name}_proj": _Linear(E, E) for name in ("q", "k", "v", "out")})
        self.mlp = nn.ModuleDict({"fc1": _Linear(E, inner), "fc2": _Linear(inner, E)})

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:  # [I, P, E]
        y = self.layer_norm1(x).to(dtype)
        q, k, v = (
            self.self_attn[f"{n}_proj"](y).unflatten(2, (self.heads, -1)).transpose(1, 2) for n in "qkv"
        )
        x = x + self.self_attn["out_proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        inner = F.gelu(self.mlp["fc1"](self.layer_norm2(x).to(dtype)), approximate="tanh")
        return torch.add(x, self.mlp["fc2"](inner))


class _Tower(nn.Module):
    def __init__(self, c: dict[str, Any]) -> None:
        super().__init__()
        E, patch = c["hidden_size"], c["patch_size"]
        self.patches = (c["image_size"] // patch) ** 2
        self.embeddings = nn.ModuleDict(
            {
                "patch_embedding": nn.Conv2d(3, E, patch, patch),
                "position_embedding": nn.Embedding(self.patches, E),
            }
        )
        layers = nn.ModuleList(_Layer(c) for _ in range(c["num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(E, c.get("layer_norm_eps", 1e-6))

    def forward(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:  # [I, 3, side, side] -> [I, P, E]
        outputs = []
        for tiles in pixels.split(max(1, _PATCHES_AT_ONCE // self.patches)):
            x = self.embeddings["patch_embedding"](tiles.to(self.post_layernorm.weight)).flatten(2).mT
            x = x + self.embeddings["position_embedding"].weight
            for layer in self.encoder["layers"].children():
                x = layer(x, dtype)
            outputs.append(self.post_layernorm(x))
        return torch.cat(outputs)


class Vision(nn.Module):
    def __init__(self, config: dict[str, Any], width: int) -> None:
        super().__init__()
        c = _DEFAULTS | config.get("vision_config", {})
        if c.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
            raise UserError(f"not supported: a vision tower with hidden_act {c['hidden_act']!r}")
        self.image_token_id: int = config.get("image_token_id", 128257)
        self.scale: int = config.get("scale_factor", 2)
        self.tile_side: int = c["image_size"]
        self.vision_model = _Tower(c)
        self.tokens_per_tile = self.vision_model.patches // self.scale**2
        projection = nn.ModuleDict({"proj": _Linear(c["hidden_size"] * self.scale**2, width, bias=False)})
        self.connector = nn.ModuleDict({"modality_projection": projection})
        # A frozen tower's output, for as long as its pixels live: from sampling through the update.
        self.encoded = WeakTensorKeyDictionary()

    def _encode(self, pixel_values: list[Tensor], dtype: torch.dtype) -> Tensor:
        if self.vision_model.post_layernorm.weight.requires_grad:
            features: Tensor = self.vision_model(torch.cat(pixel_values), dtype)
            return features
        for pixels in pixel_values:
            if pixels not in self.encoded:
                self.encoded[pixels] = self.vision_model(pixels, dtype)
        return torch.cat([self.encoded[pixels] for pixels in pixel_values])

    def forward(
        self,
        x: Tensor,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor | None,
        dtype: torch.dtype,
        pixel_values: list[Tensor],
        image_grid_thw: list[Tensor],
    ) -> Tensor:
        """The embeddings x [B, T, C], with each sequence's images in its image slots."""
        starts = position_ids == 0 if attention_mask is None else (position_ids == 0) & attention_mask.bool()
        sequence = (starts.flatten().cumsum(0) - 1).cpu()
        placeholders = (input_ids.flatten() == self.image_token_id).nonzero()[:, 0].cpu()
        slots = []
        for n, (pixels, grid) in enumerate(zip(pixel_values, image_grid_thw, strict=True)):
            tiles = sum(rows * columns + (rows * columns > 1) for _, rows, columns in grid.tolist())
            # The slots are a sequence's first placeholders. Any after those were sampled, and stay tokens.
            slots.append(placeholders[sequence[placeholders] == n][: tiles * self.tokens_per_tile])
            if tiles != len(pixels) or len(slots[-1]) != tiles * self.tokens_per_tile:
                raise UserError(f"sequence {n} has {len(pixels)} image tiles, which its prompt does not fit")
        if not any(map(len, pixel_values)):
            return x
        features = self._encode([pixels for pixels in pixel_values if len(pixels)], dtype)
        # Pixel shuffle: each block of scale × scale patches becomes one token, channels varying fastest.
        side = int(features.shape[1] ** 0.5) // self.scale
        blocks = features.unflatten(1, (side, self.scale, side, self.scale)).transpose(2, 3).flatten(3)
        tokens = self.connector.get_submodule("modality_projection.proj")(blocks.flatten(0, 2).to(dtype))
        return x.flatten(0, 1).index_copy(0, torch.cat(slots).to(x.device), tokens.to(x.dtype)).view_as(x)
