"""SmolVLM's vision tower and connector (Idefics3), under Hugging Face's parameter names.

An image is cut into square tiles, and a tile into patches. The tower reads a tile's patches. The connector
turns them into a few embeddings, which take the places of the prompt's image tokens.

Shapes: I tiles, P patches in a tile, E tower width, C decoder width.
"""

import math
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from plaingrpo import Json, UserError
from plaingrpo.chat.images import TOWER_DEFAULTS, tower_config
from plaingrpo.model import sequences

_DEFAULT_IMAGE_TOKEN = 128257
_COLOURS = 3
_PATCHES_AT_ONCE = 4096
_MISFIT = "the sequences' image tiles do not fit the placeholders in their prompts"
# A frozen tower's output for each pixel tensor that is still alive: from sampling through the update.
_ENCODED = WeakTensorKeyDictionary()


class _Layer(nn.Module):
    def __init__(self, c: Json) -> None:
        super().__init__()
        E = c["hidden_size"]
        inner = c["intermediate_size"]
        self.heads = c["num_attention_heads"]
        self.layer_norm1 = nn.LayerNorm(E, c["layer_norm_eps"])
        self.layer_norm2 = nn.LayerNorm(E, c["layer_norm_eps"])
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(E, E) for name in ("q", "k", "v", "out")})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(E, inner), "fc2": nn.Linear(inner, E)})

    def forward(self, x: Tensor) -> Tensor:  # [I, P, E]
        x = x + self._attend(self.layer_norm1(x))
        inner = F.gelu(self.mlp["fc1"](self.layer_norm2(x)), approximate="tanh")
        return x + self.mlp["fc2"](inner)

    def _attend(self, x: Tensor) -> Tensor:
        """Every patch sees every other patch of its tile."""
        heads = (self.heads, -1)
        q = self.self_attn["q_proj"](x).unflatten(2, heads).transpose(1, 2)
        k = self.self_attn["k_proj"](x).unflatten(2, heads).transpose(1, 2)
        v = self.self_attn["v_proj"](x).unflatten(2, heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(q, k, v)
        return self.self_attn["out_proj"](mixed.transpose(1, 2).flatten(2))


class _Tower(nn.Module):
    def __init__(self, c: Json) -> None:
        super().__init__()
        E = c["hidden_size"]
        side = c["patch_size"]
        self.patches = (c["image_size"] // side) ** 2
        self.embeddings = nn.ModuleDict()
        self.embeddings["patch_embedding"] = nn.Conv2d(_COLOURS, E, kernel_size=side, stride=side)
        self.embeddings["position_embedding"] = nn.Embedding(self.patches, E)
        layers = nn.ModuleList(_Layer(c) for _ in range(c["num_hidden_layers"]))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(E, c["layer_norm_eps"])

    def forward(self, pixels: Tensor) -> Tensor:  # [I, 3, side, side] -> [I, P, E]
        outputs = []
        for tiles in pixels.split(max(1, _PATCHES_AT_ONCE // self.patches)):
            x = self.embeddings["patch_embedding"](tiles.to(self.post_layernorm.weight)).flatten(2).mT
            x = x + self.embeddings["position_embedding"].weight
            for layer in self.encoder["layers"].children():
                x = layer(x)
            outputs.append(self.post_layernorm(x))
        return torch.cat(outputs)


class Vision(nn.Module):
    def __init__(self, config: Json, width: int) -> None:
        super().__init__()
        c = tower_config(config)
        if c["hidden_act"] != TOWER_DEFAULTS["hidden_act"]:
            raise UserError(f"not supported: a vision tower with hidden_act {c['hidden_act']!r}")
        self.image_token_id: int = config.get("image_token_id", _DEFAULT_IMAGE_TOKEN)
        self.scale: int = c["scale_factor"]
        self.vision_model = _Tower(c)
        self.tokens_per_tile: int = c["tokens_per_tile"]
        projection = nn.ModuleDict({"proj": nn.Linear(c["hidden_size"] * self.scale**2, width, bias=False)})
        self.connector = nn.ModuleDict({"modality_projection": projection})

    def forward(
        self,
        x: Tensor,
        input_ids: Tensor,
        position_ids: Tensor,
        attention_mask: Tensor,
        pixel_values: list[Tensor],
        image_grid_thw: list[Tensor],
    ) -> Tensor:
        """The embeddings x [B, T, C], with each sequence's images in the places of its image tokens.

        The grids are not needed, since the prompts' own tokens say where each tile lies.
        """
        sizes = [len(pixels) * self.tokens_per_tile for pixels in pixel_values]
        places, sources = self._match(input_ids, position_ids, attention_mask, sizes)
        if not any(sizes):
            return x
        features = self._encode([pixels for pixels in pixel_values if len(pixels)])
        embeddings = self._connect(features).index_select(0, input_ids.new_tensor(sources)).type_as(x)
        return x.flatten(0, 1).index_copy(0, input_ids.new_tensor(places), embeddings).view_as(x)

    def _match(
        self, input_ids: Tensor, position_ids: Tensor, attention_mask: Tensor, sizes: list[int]
    ) -> tuple[list[int], list[int]]:
        """The places of the image tokens, and for each the number of its embedding among those of all images.

        Each tree of the pack has `sizes[n]` embeddings. Further image tokens were sampled, and stay tokens.
        """
        is_image = (input_ids.flatten() == self.image_token_id).tolist()
        live = attention_mask.flatten().nonzero()[:, 0].tolist()
        runs = list(sequences(position_ids.flatten().tolist(), live))
        if sum(not context for context, _ in runs) != len(sizes):
            raise UserError(_MISFIT)
        starts = [0, *accumulate(sizes)]
        places = []
        sources = []
        tree = -1
        for context, run in runs:
            if not context:
                tree += 1
            used = sum(is_image[token] for token in context)
            unused = range(starts[tree] + used, starts[tree + 1])
            for place, source in zip([token for token in run if is_image[token]], unused, strict=False):
                places.append(place)
                sources.append(source)
        if len(set(sources)) != sum(sizes):
            raise UserError(_MISFIT)
        return places, sources

    def _encode(self, pixel_values: list[Tensor]) -> Tensor:
        """The tower's output [I, P, E]."""
        weights = list(self.vision_model.parameters())
        if any(weight.requires_grad for weight in weights):
            return self.vision_model(torch.cat(pixel_values))
        tower = [(id(weight), weight._version, weight.dtype) for weight in weights]  # changes when they do
        outputs = []
        for pixels in pixel_values:
            encoded_by, output = _ENCODED.get(pixels, (None, None))
            if encoded_by != tower:
                output = self.vision_model(pixels)
                _ENCODED[pixels] = (tower, output)
            outputs.append(output)
        return torch.cat(outputs)

    def _connect(self, features: Tensor) -> Tensor:
        """[tokens, C]. Each square of scale × scale patches becomes one token: the "pixel shuffle"."""
        side = math.isqrt(features.shape[1]) // self.scale  # of a tile, in squares
        grid = features.unflatten(1, (side, self.scale, side, self.scale))
        squares = grid.transpose(2, 3).flatten(3)  # [I, side, side, scale × scale × E]
        return self.connector.get_submodule("modality_projection.proj")(squares.flatten(0, 2))
