"""Sampling on a KV cache: read the prompts (prefill), then draw tokens until each completion stops.

There is no shared random generator. Each completion brings a seed, and its random numbers are a hash of
that seed. So they do not depend on its neighbours, the batch size, the device or anything that ran before.

Shapes: N completions that are still being written, C hidden size, V vocabulary.
"""

import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from collate import Completion, prefix_tree
from model import KVCache, Transformer, sequences

_TOKENS_PER_CHARACTER = 4  # at most: UTF-8 has up to four bytes in a character, and a token may be one byte


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to draw tokens, and when to stop."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    stop_ids: Collection[int] = ()
    stop_strings: Sequence[str] = ()
    decode: Callable[[list[int]], str] | None = None  # ids to text, for the stop strings
    batch_size: int = 64  # completions that are written together; this bounds the cache

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.batch_size) < 1 or min(self.temperature, self.top_k) < 0:
            raise ValueError(
                "max_new_tokens and batch_size must be 1 or more, temperature and top_k 0 or more"
            )
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1, not {self.min_p}")
        if self.stop_strings and (self.decode is None or not all(self.stop_strings)):
            raise ValueError("stop_strings must not be empty, and need a decode function")


@torch.inference_mode()
def sample(
    model: Transformer,
    prompts: Sequence[list[int]],
    seeds: Sequence[int | str],
    how: Sampling,
    prefill: Callable[..., tuple[Tensor, KVCache]] | None = None,
    **images: list[Tensor],
) -> list[Completion]:
    """One completion for each prompt. Repeat a prompt, with different seeds, to get a group.

    `prefill` stands in for `read_prompts`, for a caller that has part of these prompts in a cache already.
    """
    if len(seeds) != len(prompts) or not all(prompts):
        raise ValueError("give one seed for each prompt, and at least one token in each prompt")
    prefill = prefill or read_prompts
    model = model.for_decoding()
    completions = [Completion(prompt, ids=[], logps=[], finish_reason="") for prompt in prompts]
    for start in range(0, len(prompts), how.batch_size):
        batch = slice(start, start + how.batch_size)
        their_images = {name: column[batch] for name, column in images.items()}
        hidden, cache = prefill(model, completions[batch], their_images, how)
        _decode(model, hidden, cache, completions[batch], seeds[batch], how)
        del cache  # before the next one is made
    if not all(math.isfinite(sum(completion.logps)) for completion in completions):
        raise ValueError("the model's output is not finite: check its weights, or lower the learning rate")
    return completions


def read_prompts(
    model: Transformer, completions: list[Completion], images: dict[str, list[Tensor]], how: Sampling
) -> tuple[Tensor, KVCache]:
    """The prefill. Returns the hidden state [N, C] at each prompt's end, and a cache with a slot for each."""
    prompts = [completion.prompt_ids for completion in completions]
    inputs, paths = prefix_tree(prompts, **images)  # so a group's prompt is read once
    input_ids = inputs.pop("input_ids").to(model.device)
    position_ids = inputs.pop("position_ids").to(model.device)
    cache = model.new_cache(len(prompts), max(map(len, prompts)) + how.max_new_tokens)
    [hidden] = model(input_ids, position_ids, cache=cache, **inputs)

    # The cache now has a slot for each branch of the tree, so about one for each different prompt.
    # Every completion gets its own copy of the slot in which its prompt ends.
    branches = sequences(position_ids[0].tolist(), range(len(hidden)))
    slot_of = {token: slot for slot, (_, run) in enumerate(branches) for token in run}
    ends = [path[-1] for path in paths]
    cache.select([slot_of[end] for end in ends])
    return hidden[ends], cache


def _decode(
    model: Transformer,
    hidden: Tensor,
    cache: KVCache,
    completions: list[Completion],
    seeds: Sequence[int | str],
    how: Sampling,
) -> None:
    """Add one token to each completion, again and again. Those that stop leave the batch."""
    uniforms = _uniforms(seeds, how.max_new_tokens).to(hidden)  # [N, max_new_tokens]
    for step in range(how.max_new_tokens):
        tokens, logps = _draw(model.lm_head(hidden), uniforms[:, step], how)
        drawn = torch.stack([tokens.float(), logps], 1).tolist()  # in one read, since each waits for a GPU
        for completion, (token, logp) in zip(completions, drawn, strict=True):
            completion.ids.append(int(token))
            completion.logps.append(logp)
            completion.finish_reason = _finish_reason(completion.ids, how)

        unfinished = [n for n, completion in enumerate(completions) if not completion.finish_reason]
        if not unfinished:
            return
        if len(unfinished) < len(completions):
            completions = [completions[n] for n in unfinished]
            tokens = tokens[unfinished]
            uniforms = uniforms[unfinished]
            cache.select(unfinished)

        positions = tokens.new_tensor([len(completion.prompt_ids) + step for completion in completions])
        hidden = model(tokens[:, None], positions[:, None], cache=cache)[:, 0]


def _uniforms(seeds: Sequence[int | str], count: int) -> Tensor:
    """For each seed, `count` random numbers in (0, 1]: its hash, cut into pieces."""
    hashes = b"".join(hashlib.shake_128(str(seed).encode()).digest(8 * count) for seed in seeds)
    integers = np.frombuffer(hashes, "<u8").reshape(-1, count)  # of 64 bits each
    integers = integers >> np.uint64(64 - 53)  # a float64 holds 53 bits
    return torch.from_numpy((integers + 1.0) / 2.0**53)


def _draw(logits: Tensor, uniforms: Tensor, how: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens [N] and their log-probs [N], from logits [N, V] and one random number each."""
    if how.temperature == 0:
        top, tokens = logits.max(1)
        return tokens, top - top  # the log-prob of a sure choice is 0, but a broken model's NaN stays NaN
    probs = _drop_unlikely(logits / how.temperature, how).softmax(1)
    cdf = probs.cumsum(1)
    goals = uniforms[:, None] * cdf[:, -1:]  # the total is 1, but for rounding
    tokens = torch.searchsorted(cdf, goals).clamp(max=logits.shape[1] - 1)  # the first to reach its goal

    # A GPU adds out of order, so its CDF can rise, by rounding alone, at a token that has no probability.
    is_impossible = probs.gather(1, tokens) == 0
    tokens = torch.where(is_impossible, probs.argmax(1, keepdim=True), tokens)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def _drop_unlikely(logits: Tensor, how: Sampling) -> Tensor:
    """Set the logits of unlikely tokens to -∞. All three ways are off by default."""
    if 0 < how.top_k < logits.shape[1]:  # keep the k likeliest, and any that tie with the last of them
        kth = logits.topk(how.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < kth, -math.inf)
    if how.top_p < 1:  # drop the least likely, as long as they add up to at most 1 - top_p
        rising, order = logits.sort(dim=1, stable=True)
        dropped = rising.softmax(1).cumsum(1) <= 1 - how.top_p
        dropped[:, -1] = False
        logits = logits.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    if how.min_p:  # drop those that are less than min_p times as likely as the likeliest
        least = logits.amax(1, keepdim=True) + math.log(how.min_p)
        logits = logits.masked_fill(logits < least, -math.inf)
    return logits


def _finish_reason(ids: list[int], how: Sampling) -> str:
    """Why a completion ends with its last token, or "" if it goes on."""
    if ids[-1] in how.stop_ids:
        return "stop"
    for text in how.stop_strings:
        tail = ids[-_TOKENS_PER_CHARACTER * (len(text) + 1) :]  # only these can hold a new stop string
        if how.decode and text in how.decode(tail):
            return "stop_string"
    if len(ids) == how.max_new_tokens:
        return "length"
    return ""
