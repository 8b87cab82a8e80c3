"""The twin of the sampler's prefill for an episode's later turns, whose prompts begin with the last turn."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plaingrpo.collate import Completion
from plaingrpo.fast.shared_cache import SharedCache
from plaingrpo.fast.twins import DecodingTwin
from plaingrpo.model import KVCache, Transformer
from plaingrpo.sampler import Sampling, read_prompts

_TOKENS_AT_ONCE = 16  # of each sequence, when the cache reads what an environment has added

_Images = dict[str, list[Tensor]]
_Key = tuple[int, ...]  # the address of a sequence's images, and then its ids


class Memory:
    """A `prefill` for `sample`. It keeps one call's cache for the next, until the weights change."""

    def __init__(self) -> None:
        self._twin: Any = None
        self._cache: KVCache | None = None
        self._completions: list[Completion] = []  # of the last call, which has written them since
        self._images: _Images = {}  # kept alive, so that no other image takes the address of one

    def __call__(
        self, model: Transformer, completions: list[Completion], images: _Images, how: Sampling
    ) -> tuple[Tensor, KVCache]:
        if not isinstance(model, DecodingTwin):
            return read_prompts(model, completions, images, how)
        if self._twin is None or model.original[0] is not self._twin.original[0]:
            self._cache = None
        self._twin = model
        prompts = [completion.prompt_ids for completion in completions]
        hidden, self._cache = self._recall(prompts, images) or read_prompts(model, completions, images, how)
        self._completions = completions
        self._images = images
        return hidden, self._cache

    def _recall(self, prompts: Sequence[list[int]], images: _Images) -> tuple[Tensor, KVCache] | None:
        """What the prefill would return, if every prompt goes on from a sequence that the cache holds."""
        cache = self._cache
        self._cache = None  # so that it is freed before another is made
        if not isinstance(cache, SharedCache):
            return None
        read = [completion.prompt_ids + completion.ids[:-1] for completion in self._completions]
        held = {key: n for n, key in enumerate(_keys(read, self._images))}
        lengths = sorted(set(map(len, held)), reverse=True)
        known = []
        for key in _keys([prompt[:-1] for prompt in prompts], images):  # the last token is read in any case
            known.append(next((key[:length] for length in lengths if key[:length] in held), ()))
        if not all(known):
            return None
        cache.deal([held[key] for key in known])
        hidden = self._read_the_rest(cache, prompts, [len(key) - 1 for key in known])
        cache.deal(list(range(len(prompts))))
        return hidden, cache

    def _read_the_rest(self, cache: SharedCache, prompts: Sequence[list[int]], starts: list[int]) -> Tensor:
        """Read each prompt from its start. Returns the hidden state [N, C] at each one's end."""
        last: dict[int, Tensor] = {}
        reading = list(range(len(prompts)))
        while True:
            pieces = [prompts[n][starts[n] : starts[n] + _TOKENS_AT_ONCE] for n in reading]
            width = max(map(len, pieces))
            # Padding is stored too, but real tokens overwrite it before any can see it.
            ids = torch.tensor([piece + [0] * (width - len(piece)) for piece in pieces])
            positions = torch.tensor([[starts[n]] for n in reading]) + torch.arange(width)
            hidden = self._twin(ids.to(self._twin.device), positions.to(self._twin.device), cache=cache)
            for n, piece, states in zip(reading, pieces, hidden, strict=True):
                last[n] = states[len(piece) - 1]
                starts[n] += len(piece)
            unfinished = [place for place, n in enumerate(reading) if starts[n] < len(prompts[n])]
            if not unfinished:
                return torch.stack([last[n] for n in range(len(prompts))])
            cache.select(unfinished)
            reading = [reading[place] for place in unfinished]


def _keys(sequences: list[list[int]], images: _Images) -> list[_Key]:
    pixel_values = images.get("pixel_values", [torch.empty(0)] * len(sequences))
    addresses = [id(pixels) if len(pixels) else 0 for pixels in pixel_values]
    return [(address, *ids) for address, ids in zip(addresses, sequences, strict=True)]
