"""Why the twins must step aside: they were written for other code than would run now.

Comparing a few outputs could not tell. It would miss a sliding window of 4,096 tokens, for example.
"""

import sys

from torch import nn

from plaingrpo.edits import digest
from plaingrpo.model import Transformer, _Attention, _Block

# The definitions that the twins restate or rely on, each with a digest of its source. Whoever changes one
# for good must bring the twins in line, and then its digest; tests/test_twins.py prints the new one.
DIGESTS = {
    "model.Transformer": "6a2b78c8f4e0",
    "model._Block": "f977243f0de3",
    "model._Attention": "d33be2978ad0",
    "model._MLP": "8e5fb3bcda89",
    "model._angles": "81e81e6ba33f",
    "model.sequences": "d1538790559a",
    "model.KVCache": "8a1d80ea2d74",
    "sampler.read_prompts": "6c4f0cb62ebd",
    "sampler._decode": "c698eb52b06e",
}
_TORCH_LAYERS = (nn.Linear, nn.RMSNorm, nn.Embedding, nn.ModuleList)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def edited_definition() -> str | None:
    for name, expected in DIGESTS.items():
        file, _, definition = name.partition(".")
        module = sys.modules.get(f"plaingrpo.{file}")
        if module and digest(module, definition) != expected:
            return f"{definition} in {file}.py is edited"
    return None


def touched_layer(model: Transformer) -> str | None:
    if any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS):
        return "every module has a hook"
    if type(model.lm_head) is not nn.Linear:
        return "lm_head is replaced"
    if model.lm_head.bias is not None:
        return "lm_head has a bias"
    # The other submodules, such as a vision tower, have no twins.
    for name, layer in [("the model", model), ("lm_head", model.lm_head), *_layers(model)]:
        if _has_hook(layer):
            return f"{name} has a hook"
        if vars(layer).keys() & {"forward", "_rotate", "_attend"}:
            return f"a method of {name} is replaced"
        if not _is_known(type(layer)):
            return f"{name} is replaced"
    return None


def _layers(model: Transformer) -> list[tuple[str, nn.Module]]:
    blocks = model.layers.named_modules(prefix="layers")
    return [("embed_tokens", model.embed_tokens), ("norm", model.norm), *blocks]


def _has_hook(layer: nn.Module) -> bool:
    """The hooks of --fsdp do not count, since they only fetch the weights."""
    hooks = [hook for kind in _HOOKS for hook in getattr(layer, kind).values()]
    return not all(map(_is_from_fsdp, hooks))


def _is_from_fsdp(thing: object) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("torch.distributed.fsdp")


def _is_known(kind: type) -> bool:
    if _is_from_fsdp(kind):  # it gives each module that it shards a subclass
        kind = kind.__bases__[-1]
    if kind in (_Block, _Attention):  # the twins need their own subclasses of these
        return False
    return kind in _TORCH_LAYERS or kind.__module__.startswith("plaingrpo.")
