"""LoRA (Hu et al. 2021): a frozen linear layer plus a trained product of two thin matrices."""

import json
import math
import re
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from plaingrpo import Json, Tensors, UserError
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.source import ADAPTER_FILES, Source, read_json
from plaingrpo.config import Config
from plaingrpo.config.options import as_flags
from plaingrpo.console import count
from plaingrpo.model import Transformer, stored_name
from plaingrpo.ranks.ranks import ALONE, Ranks

_CONFIG_FILE, _WEIGHTS_FILE = ADAPTER_FILES
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
_PEFT_DEFAULT = 8  # of r, and of alpha
# With any of these in peft's config, the layer is no longer base(x) + (alpha / r) B A x.
_NOT_PLAIN = (
    "use_dora use_qalora use_bdlora lora_bias fan_in_fan_out rank_pattern alpha_pattern modules_to_save "
    "layer_replication target_parameters trainable_token_indices alora_invocation_tokens arrow_config"
).split()
_PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": [None, "none"],
    "init_lora_weights": [None, True, False, "gaussian", "eva", "orthogonal"],  # PiSSA changes the base too
}
_WRAPPER = re.compile(r"\b(_\w+|base)\.")  # in a name: torch.compile's _orig_mod and its like, and our own
_SAME_ROW = 0.05  # rows of the head are twins if their distance is below this share of a usual row's length


class LoraLinear(nn.Module):
    """base(x) + (alpha / r) B A x. B starts at zero, so the first policy is the base model."""

    def __init__(
        self, base: nn.Linear, r: int, alpha: float, generator: torch.Generator, like: Tensor
    ) -> None:
        """A and B get the device and dtype of `like`. The base's may be other ones."""
        super().__init__()
        self.base = base
        self.r = r
        self.alpha = alpha
        uniform = torch.rand(r, base.in_features, generator=generator) * 2 - 1
        self.lora_A = nn.Parameter((uniform / base.in_features**0.5).to(like))
        self.lora_B = nn.Parameter(like.new_zeros(base.out_features, r))

    def forward(self, x: Tensor) -> Tensor:
        update = F.linear(F.linear(x, self.lora_A), self.lora_B)
        return self.base(x) + self.alpha / self.r * update


def check_targets(targets: list[str] | None) -> list[str]:
    if targets is None or targets == ["all-linear"]:
        return list(_PROJECTIONS)
    for name in targets:
        if name not in _PROJECTIONS:
            raise UserError(f"--lora_target_modules {name}: choose among {' '.join(_PROJECTIONS)}")
    return targets


def add_adapter(
    model: Transformer, r: int, alpha: float | None, targets: list[str] | None, seed: int
) -> None:
    """Freeze the model, and adapt its projections. An adapter that it has already goes on training."""
    present = adapter_options(model)
    if present:
        asked = [r, alpha, targets and sorted(set(check_targets(targets)))]
        if any(wish and wish != own for wish, own in zip(asked, present.values(), strict=True)):
            raise UserError(
                f"the model has an adapter with other settings ({as_flags(present)}): leave out the LoRA "
                "options, and TRL's use_peft"
            )
        return
    generator = torch.Generator().manual_seed(seed)
    model.requires_grad_(False)
    for parent in list(model.layers.modules()):
        for name, child in parent.named_children():
            if name in check_targets(targets) and isinstance(child, nn.Linear):
                setattr(parent, name, LoraLinear(child, r, alpha or 2 * r, generator, model.norm.weight))


def plain_name(name: str) -> str:
    """The name that a parameter or a layer would have without any wrapper around it."""
    return _WRAPPER.sub("", f"{name}.").removesuffix(".")


def adapted(model: Transformer) -> dict[str, LoraLinear]:
    return {plain_name(name): layer for name, layer in model.named_modules() if isinstance(layer, LoraLinear)}


def adapter_options(model: Transformer) -> Json:
    """The options that would give the model its adapter. Without one, there are none."""
    layers = adapted(model)
    if not layers:
        return {}
    first = next(iter(layers.values()))
    targets = sorted({name.rpartition(".")[2] for name in layers})
    return {"lora_r": first.r, "lora_alpha": first.alpha, "lora_target_modules": targets}


def plain_weights(model: Transformer, merged: bool, ranks: Ranks = ALONE) -> Tensors:
    """The weights under their names without an adapter, with it merged in or left out. Shards stay shards."""
    weights = {}
    for name, p in model.named_parameters():
        if ".lora_" not in name:
            weight = p.detach() if ranks.shards else p.detach().to("cpu", model.norm.weight.dtype)
            weights[plain_name(name)] = weight
    if merged:
        for name, layer in adapted(model).items():
            W = weights[f"{name}.weight"]
            A = ranks.whole(layer.lora_A.detach())
            B = ranks.whole(layer.lora_B.detach())
            update = layer.alpha / layer.r * B @ A
            weights[f"{name}.weight"] = W + ranks.shard_like(update.cpu(), W)
    return weights


@torch.no_grad()
def refuse_frozen_twins(model: Transformer, chat: Chat, cfg: Config, examples: list[Json]) -> None:
    """Refuse to teach a marker, such as the end of a turn, that a frozen head cannot tell from other tokens.

    Tokens that pretraining never met have nearly equal rows, and so nearly equal logits for any hidden state.
    """
    if model.lm_head.weight.requires_grad and not cfg.lora_r:
        return
    head = model.lm_head.weight.float()  # [V, C]
    reach = _SAME_ROW * head.norm(dim=1).median()
    taught = {n for example in examples for n in compress(example["input_ids"], example["completion_mask"])}
    for token in sorted(taught & chat.tokenizer.added.keys()):
        distances = torch.cdist(head[token, None], head)[0]
        twins = set((distances <= reach).nonzero()[:, 0].tolist()) - {token} - chat.stop_ids
        if twins:
            raise UserError(
                f"LoRA cannot teach {chat.decode([token], special=True)}: it freezes the head, in which that "
                f"token's row is untrained, and all but equal to {count(len(twins), 'other')}. Warm up "
                "without LoRA, or start from a model that knows the token, such as an instruction-tuned one."
            )


# ---------------------------------------------------------------------------- peft's format


def _peft_name(model: Transformer, layer: str, matrix: str) -> str:
    return f"base_model.model.{stored_name(model, layer)}.{matrix}.weight"


def _read_tensors(folder: Path) -> Tensors:
    try:
        return load_file(folder / _WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read {folder / _WEIGHTS_FILE} (pickles are never loaded): {error}"
        ) from error


def trained_adapters_in(folder: Path) -> Iterator[Path]:
    """The subfolders whose adapter would change a model. One whose weights the hub did not send counts."""
    for config in folder.glob(f"*/{_CONFIG_FILE}"):
        inner = config.parent
        is_known = (inner / _WEIGHTS_FILE).exists()
        if not is_known or any(x.any() for name, x in _read_tensors(inner).items() if "lora_A" not in name):
            yield inner


def load_adapter(model: Transformer, folder: Path) -> None:
    """Freeze the model, and give it the adapter in this folder."""
    config = read_json(folder / _CONFIG_FILE)
    _check_is_plain(config, folder)
    tensors = _read_tensors(folder)
    r = config.get("r", _PEFT_DEFAULT)
    alpha = config.get("lora_alpha", _PEFT_DEFAULT)
    if not (isinstance(alpha, int | float) and alpha > 0):
        raise UserError(
            f"{folder} has lora_alpha={alpha!r}: give it the value above 0 that it was trained with"
        )
    size = sum(float(x.abs().sum()) for x in tensors.values())
    if not 0 < size < math.inf:  # A's gradient is proportional to B, and B's to A
        raise UserError(
            f"the adapter {folder} cannot learn, since its weights are all 0 or not finite: save it anew"
        )
    if config.get("use_rslora"):  # it divides by √r, not by r
        alpha *= math.sqrt(r)

    model.requires_grad_(False)
    for name, child in list(model.layers.named_modules(prefix="layers")):
        A = _peft_name(model, name, "lora_A")
        B = _peft_name(model, name, "lora_B")
        shapes = [tuple(tensors[key].shape) for key in (A, B) if key in tensors]
        if isinstance(child, nn.Linear) and shapes == [(r, child.in_features), (child.out_features, r)]:
            layer = LoraLinear(child, int(r), alpha, torch.Generator(), model.norm.weight)
            layer.lora_A.detach().copy_(tensors.pop(A))
            layer.lora_B.detach().copy_(tensors.pop(B))
            model.set_submodule(name, layer)
    if tensors or not adapted(model):
        raise UserError(
            f"{folder}: {next(iter(tensors), 'it')} fits no projection in the base model's decoder"
        )


def _check_is_plain(config: Json, folder: Path) -> None:
    changed = [name for name in _NOT_PLAIN if config.get(name)]
    changed += [name for name, plain in _PLAIN.items() if config.get(name) not in plain]
    if changed:
        raise UserError(
            f"{folder} is no plain LoRA adapter: it has {changed[0]}={config.get(changed[0])!r}. "
            "Merge it with peft's merge_and_unload(), and start from the saved result."
        )


def adapter_tensors(model: Transformer) -> Tensors:
    """What adapter_model.safetensors holds."""
    tensors = {}
    for name, layer in adapted(model).items():
        tensors[_peft_name(model, name, "lora_A")] = layer.lora_A.detach()
        tensors[_peft_name(model, name, "lora_B")] = layer.lora_B.detach()
    return tensors


def write_adapter_files(
    model: Transformer, source: Source, base: tuple[str, str | None], folder: Path
) -> None:
    """All but that file, with the tokenizer and the template. `base` is a model's name and commit."""
    source.write_all_but_config(folder)
    options = adapter_options(model)
    targets = options["lora_target_modules"]
    is_everywhere = len(adapted(model)) == len(targets) * len(model.layers)
    if model.vision or not is_everywhere:  # short names would also match projections that we leave alone
        targets = sorted(stored_name(model, name) for name in adapted(model))
    config = {
        "peft_type": "LORA",
        "task_type": None if model.vision else "CAUSAL_LM",
        "base_model_name_or_path": base[0],
        "revision": base[1],
        "r": options["lora_r"],
        "lora_alpha": options["lora_alpha"],
        "target_modules": targets,
    }
    (folder / _CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
