"""The twins in plaingrpo/fast/: each equals its definition, and all step aside for an edit or a hook."""

import random
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from plaingrpo import model as model_module
from plaingrpo import sampler
from plaingrpo.collate import collate
from plaingrpo.fast import Memory, decoding, products, recomputing, stepping_aside, tiled_head, twins
from plaingrpo.grpo import Config, log_probs, train
from plaingrpo.model import Transformer
from plaingrpo.models import load, make_trainable
from plaingrpo.sampler import Sampling, sample

import helpers
from helpers import close, gradients, plain_logps, run, transformer

PROMPTS, COMPLETIONS = [[1, 2, 3]] * 3 + [[9]] * 2, [[4, 5], [2], [7, 8, 9, 2], [3, 3, 3], [5, 2]]
needs_onednn = pytest.mark.skipif(not products.HAS_ONEDNN, reason="needs an x86 CPU")


def total(model):
    return log_probs(model, PROMPTS, COMPLETIONS)[0].sum()


class Operations(TorchDispatchMode):
    """Notes each operation's name, and a weak reference to its first result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        first = out[0] if isinstance(out, (tuple, list)) and out else out
        self.seen.append((op.__name__, weakref.ref(first) if isinstance(first, torch.Tensor) else None))
        return out

    def results(self, start):
        return [ref for name, ref in self.seen if name.startswith(start) and "backward" not in name]


# ---------------------------------------------------------------------------- the same numbers


@pytest.mark.slow
def test_at_sizes_where_every_twin_is_on_they_equal_the_definitions():
    """No limit is lowered: several tiles, more logits than are kept, blocks of 64, and recomputed blocks."""
    sizes = {"vocab_size": 50_000, "hidden_size": 64, "num_hidden_layers": 84, "layers_without_rope": (1,)}
    rng = random.Random(0)
    prompt = rng.choices(range(50_000), k=180)
    completions = [rng.choices(range(50_000), k=n) for n in (210, 209, 200, 190, 180, 170, 160, 100)]
    tokens = len(prompt) + sum(len(ids) - 1 for ids in completions)
    assert tokens * 64 * 84 > recomputing._FEW_ACTIVATIONS
    assert sum(map(len, completions)) * 50_000 > tiled_head._MANY_LOGITS
    plain, fast = transformer(**sizes), transformer(twins=True, **sizes)
    for p in [*plain.layers.parameters(), *fast.layers.parameters()]:
        p.detach().mul_(0.3)  # or so deep a model would magnify rounding
    logps, entropy, mask = log_probs(fast, [prompt] * 8, completions, 0.7)
    actual = gradients(fast, (logps.sin() + entropy.cos()).sum())
    for n, ids in enumerate(completions):  # one at a time, to save memory
        expected, expected_entropy, _ = log_probs(plain, [prompt], [ids], 0.7)
        close(logps[n, mask[n]], expected[0])
        close(entropy[n, mask[n]], expected_entropy[0])
        (expected.sin() + expected_entropy.cos()).sum().backward()
    close(actual, {name: p.grad for name, p in plain.named_parameters()}, 1e-9)


def test_the_shared_cache_equals_the_plain_one_as_it_grows_and_completions_finish():
    shape = {"vocab_size": 60, "qk_norm": True, "layers_without_rope": (1,)}
    prompts = [[7] * 40 + [n] * n for n in (0, 3, 9) for _ in range(n % 4 + 2)]
    how = Sampling(max_new_tokens=100, stop_ids={0}, temperature=2.0)
    expected = sample(transformer(**shape), prompts, range(len(prompts)), how)
    actual = sample(transformer(twins=True, **shape), prompts, range(len(prompts)), how)
    assert len({len(c.ids) // 32 for c in expected}) > 2
    assert [c.ids for c in actual] == [c.ids for c in expected]
    close([c.logps for c in actual], [c.logps for c in expected])


@pytest.mark.parametrize("side", ["left", "right", "inside"])
def test_block_attention_equals_the_mask_on_padded_sequences(side):
    batch = collate([{"input_ids": [n % 17 for n in range(length)]} for length in (70, 3, 41)])
    mask = batch["attention_mask"]
    mask = {"right": mask, "left": mask.flip(1), "inside": mask * (torch.arange(70) % 5 != 2)}[side]
    plain, fast = (transformer(twins=x)(batch["input_ids"], attention_mask=mask) for x in (False, True))
    close(fast, plain)


def test_recomputing_repeats_no_product_or_attention_and_survives_a_second_backward(small_limits):
    expected = gradients(model := transformer(), total(model))
    counts = []
    for checkpointing in (False, True):
        model = transformer(twins=True)
        model.activation_checkpointing = checkpointing
        with Operations() as operations:
            loss = total(model)
            forward = len(operations.seen)
            (loss / 2).backward(retain_graph=True)
        counts.append((len(operations.results("mm")), len(operations.results("_scaled_dot"))))
        assert any(name.startswith("silu.") for name, _ in operations.seen[forward:])  # made again
        (loss / 2).backward()
        close({name: p.grad for name, p in model.named_parameters()}, expected)
    assert counts[0][0] < counts[1][0] and [counts[0][1], counts[1][1]] == [2 * 3, 2 * 2 * 3]


def test_the_fast_model_works_with_autograd_grad_and_a_frozen_head(small_limits):
    expected = gradients(model := transformer(), total(model))
    model = transformer(twins=True)
    model.lm_head.requires_grad_(False)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    actual = dict(zip(trained, torch.autograd.grad(total(model), list(trained.values())), strict=True))
    close(actual, {name: expected[name] for name in trained})
    assert all(p.grad is None for p in model.parameters())


@needs_onednn
@pytest.mark.parametrize("few_activations", [0, 10**9])
def test_onednn_products_give_the_same_gradient(few_activations, small_limits, monkeypatch):
    monkeypatch.setattr(products, "_ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(recomputing, "_FEW_ACTIVATIONS", few_activations)
    plain, fast = (transformer(dtype=torch.float32, qkv_bias=True, twins=x) for x in (False, True))
    with Operations() as operations:
        actual = gradients(fast, total(fast))
    close(actual, gradients(plain, total(plain)), 1e-4)
    assert len(operations.results("_linear_pointwise")) >= 3 * 7 * 2 and not operations.results("mm")


def test_the_products_own_backward_is_exact():
    x, W = torch.randn(2, 3, 4, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(products._Product.apply, (x.requires_grad_(), W.requires_grad_()))


@pytest.mark.parametrize("kind", ["onednn", "float64"])
@torch.no_grad()
def test_the_decoding_twin_gives_the_same_logits(kind, small_limits, monkeypatch):
    dtype, tolerance = (torch.float64, 1e-10) if "64" in kind else (torch.float32, 1e-5)
    if dtype == torch.float64:  # oneDNN has no such product, but the rest of the twin can be held to it
        monkeypatch.setattr(decoding, "_is_copied", lambda *_: True)
    shape = {"dtype": dtype, "qkv_bias": True, "qk_norm": True, "rms_norm_eps": 0.1}
    plain, fast = transformer(**shape), transformer(twins=True, **shape)
    for model in (plain, fast):
        model.layers[0].self_attn.k_proj.bias = None
    twin = fast.for_decoding()
    assert twin is not fast and twin.for_decoding() is twin
    for ids in torch.arange(15).view(3, 5), torch.arange(15).view(3, 5).flip(1):
        close(twin.lm_head(twin(ids)), plain.lm_head(plain(ids)), tolerance)
    close(log_probs(twin, PROMPTS, COMPLETIONS)[0], log_probs(plain, PROMPTS, COMPLETIONS)[0], tolerance)


@needs_onednn
@torch.no_grad()
def test_the_decoding_twin_needs_four_products_a_block(small_limits):
    with Operations() as operations:
        sample(transformer(dtype=torch.float32, twins=True), [[1]], [0], Sampling(max_new_tokens=1))
    assert len(operations.results("_linear_pointwise")) == 4 * 2 + 1  # and one for the head


@pytest.mark.parametrize(("room", "tiles_made_again"), [(0, 4), (3 * 12, 2), (3 * 17, 0)])
def test_backward_makes_again_only_the_logits_that_it_had_no_room_for(room, tiles_made_again, monkeypatch):
    monkeypatch.setattr(tiled_head, "_CPU_TILE", 5)
    monkeypatch.setattr(tiled_head, "_MANY_LOGITS", room)
    model, targets = transformer(twins=True), torch.tensor([0, 7, 16])
    hidden = model.embed_tokens.weight[:3].detach().requires_grad_()
    inputs = hidden, model.lm_head.weight
    expected = torch.autograd.grad(model.lm_head(hidden).log_softmax(1)[range(3), targets].sum(), inputs)
    logps = model.logps(hidden, targets)[0].sum()
    for tiles in tiles_made_again, 4:  # the first pass uses up what was kept
        with Operations() as operations:
            close(torch.autograd.grad(logps, inputs, retain_graph=True), expected)
        assert len(operations.results("mm")) == 2 * 4 + tiles


def test_a_coarse_product_leaves_a_sure_token_s_log_prob_exact(monkeypatch):
    """As under TF32, which keeps 10 bits of each factor."""
    model = transformer(twins=True, dtype=torch.float32, vocab_size=5000, hidden_size=64)
    targets = torch.arange(0, 5000, 50)
    hidden = 10 * model.lm_head.weight.detach()[targets]
    exact = model.lm_head(hidden).double().log_softmax(1)[range(100), targets]
    monkeypatch.setattr(tiled_head, "product", lambda x, W: x.half().float() @ W.half().float().T)
    logps, _ = model.logps(hidden, targets)
    assert logps.max() <= 0 and (logps - exact).abs()[exact > -1e-3].max() < 1e-5


def test_no_tensor_of_a_loaded_model_holds_tokens_by_vocabulary_or_the_square_of_a_pack():
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    model = load(helpers.write_model("wide", vocab_size=20_000)).model
    prompts, completions = [[n // 8] * 40 for n in range(64)], [[n] * 50 for n in range(64)]
    with Largest() as largest:
        log_probs(model, prompts, completions)[0].sum().backward()
    assert largest.size <= 3200 * tiled_head._CPU_TILE < 3456**2  # scored tokens, and the pack


# ---------------------------------------------------------------------------- which run


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"task": "sort"}, "plain"),
        ({"task": "sort", "kernels": "fast"}, "fast"),
        ({}, "fast"),
        ({"kernels": "plain"}, "plain"),
    ],
)
def test_which_kernels_a_run_uses(options, said, base, capsys, monkeypatch):
    called = []
    for module, name in [(twins, "BlockAttention"), (twins, "tiled_logps"), (twins, "SharedCache")]:
        twin = getattr(module, name)
        target, method = (twin, "__init__") if isinstance(twin, type) else (module, name)
        real = getattr(target, method)
        monkeypatch.setattr(target, method, lambda *x, real=real: called.append(real) or real(*x))
    tiny = {"sft_steps": 1, "per_device_train_batch_size": 8, "num_generations_eval": 1, "eval_greedy": False}
    run(tiny if "task" in options else base, max_steps=1, **options)
    assert "Kernels" not in capsys.readouterr().out
    assert len(set(called)) == (3 if said == "fast" else 0)


def test_the_kernels_may_change_on_resume_and_for_a_given_model(base):
    base |= {"lr_scheduler_type": "constant"}
    run(base, output_dir="both", max_steps=1, kernels="plain")
    run(base, output_dir="both", resume=True, kernels="fast").assert_equal_up_to_rounding(run(base))
    loaded = load(base.pop("model"), "float64")
    for kernels, said in [("plain", "plain"), ("auto", "fast")]:
        list(train(Config(**base, kernels=kernels), model=loaded))
        assert loaded.model.uses_twins() == (said == "fast")


def test_importing_changes_nothing_in_the_process():
    code = """
import ctypes, os, sys, torch, numpy, tokenizers
def no_library(*_): raise AssertionError("the allocator is not ours to set")
def state(): return [*sys.meta_path], [*sys.path], dict(os.environ), *of_torch()
def of_torch(): return torch.backends.cuda.matmul.allow_tf32, torch.get_num_threads()
before, ctypes.CDLL = state(), no_library
import plaingrpo.grpo
assert state() == before
"""
    done = helpers.python("-c", code)
    assert done.returncode == 0, done.stderr


# ---------------------------------------------------------------------------- stepping aside


def test_the_digests_are_those_of_the_definitions():
    """If this fails, bring the twins in line with your change, and then the digest."""
    modules = {"model": model_module, "sampler": sampler}
    names = {name: name.split(".") for name in stepping_aside.DIGESTS}
    now = {name: stepping_aside.digest(modules[file], x) for name, (file, x) in names.items()}
    assert now == stepping_aside.DIGESTS


EDITS = {
    "logps": ("model.py", "        logits = self.lm_head(hidden) / temperature"),
    "mask": ("model.py", "        B, T = position_ids.shape"),
    "cache": ("model.py", "        keys = self._keys[layer][: len(k)]"),
    "constructor": ("model.py", "        self.bfloat16_compute = False"),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", [pytest.param(x, marks=[pytest.mark.slow] * (x != "logps")) for x in EDITS])
def test_an_edit_to_a_root_file_runs_on_a_loaded_model(edit, base):
    for name in ("grpo.py", "model.py", "sampler.py", "collate.py"):
        shutil.copy(helpers.ROOT / name, name)
    file, line = Path(EDITS[edit][0]), EDITS[edit][1]
    assert file.read_text("utf-8").count(line) == 1
    file.write_text(file.read_text("utf-8").replace(line, f"        raise SystemExit(7)\n{line}"), "utf-8")
    done = helpers.python("grpo.py", *helpers.flags(base))
    assert done.returncode == 7 and "in model.py is edited, so the fast twins step aside" in done.stdout


def hook_backward(model, _):
    model.layers[0].mlp.up_proj.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))


def hook_forward(model, _):
    model.layers[1].self_attn.v_proj.register_forward_hook(lambda *args: args[2].mul_(2))


def hook_head(model, _):
    model.lm_head.register_forward_hook(lambda *args: 2 * args[2])


def replace_forward(model, _):
    layer = model.layers[0].mlp.down_proj
    layer.forward = lambda x: nn.functional.linear(x.sin(), layer.weight)


def replace_layer(model, _):
    model.layers[0].mlp.up_proj = nn.Sequential(model.layers[0].mlp.up_proj, nn.ReLU(inplace=True))


def give_the_head_a_bias(model, _):
    model.lm_head.bias = nn.Parameter(torch.linspace(-2, 2, 17, dtype=torch.float64))


def patch_the_mlp(model, monkeypatch):
    def edited(self, x):  # in another order, twice, and on another input
        return self.down_proj(self.up_proj(x.sin()) * self.gate_proj(x).relu_() * self.gate_proj(x))

    monkeypatch.setattr(model_module._MLP, "forward", edited)


def patch_in_a_window(model, monkeypatch, visible=Transformer._visible):
    def windowed(self, position_ids, attention_mask, cache):
        keys = torch.arange(cache.length)[None] if cache and cache.has_prompts else position_ids
        near = position_ids[:, :, None] - keys[:, None, :] < 2
        return visible(self, position_ids, attention_mask, cache) & near

    monkeypatch.setattr(Transformer, "_visible", windowed)


CHANGES = [hook_backward, hook_forward, hook_head, replace_forward, replace_layer, give_the_head_a_bias]


@pytest.mark.parametrize("change", [*CHANGES, patch_the_mlp, patch_in_a_window])
def test_a_hook_or_a_replaced_layer_acts_and_is_announced_once(change, small_limits, monkeypatch, capsys):
    plain, fast, memory, how = transformer(), transformer(twins=True), Memory(), Sampling(max_new_tokens=5)
    before = gradients(fast, total(fast))["embed_tokens.weight"]
    sample(fast, PROMPTS, range(5), how, memory)
    assert not capsys.readouterr().out
    for model in (plain, fast):
        change(model, monkeypatch)
    actual = gradients(fast, total(fast))
    close(actual, gradients(plain, total(plain)))
    assert len(actual) == len(list(fast.parameters())) and not actual["embed_tokens.weight"].allclose(before)
    for c in sample(fast, PROMPTS, range(5), how, memory):
        close(plain_logps(plain, c.prompt_ids, c.ids), c.logps)
    assert capsys.readouterr().out.count("the fast twins step aside") == 1


@pytest.mark.parametrize("tied", [False, True])
def test_the_fast_embedding_has_torchs_gradient_also_on_repeated_and_pad_tokens(tied):
    shape = {"pad_token_id": 3, "tie_word_embeddings": tied}
    plain, fast = transformer(**shape), transformer(twins=True, **shape)
    actual = gradients(fast, total(fast))
    close(actual, gradients(plain, total(plain)))
    assert actual["embed_tokens.weight"][3].any()


def test_a_gradient_hook_on_a_weight_acts_with_the_twins_on(small_limits, capsys):
    model = transformer(twins=True)
    before = gradients(model, total(model))
    for weight in (model.lm_head.weight, model.layers[0].mlp.up_proj.weight):
        weight.register_hook(lambda gradient: 3 * gradient)
    after = gradients(model, total(model))
    for name in ("lm_head.weight", "layers.0.mlp.up_proj.weight"):
        close(after[name], 3 * before[name])
    assert not capsys.readouterr().out


def in_bfloat16(lora_r=0, **shape):
    model = transformer(dtype=torch.float32, twins=True, **shape)
    make_trainable(model, Config(dtype="bfloat16", lora_r=lora_r))
    return model


def operations_of_one_token(model):
    twin = model.for_decoding()
    counts = []
    for tokens in (2, 3):
        with Launches() as launches:
            sample(twin, [[1, 2, 3]] * 2 + [[4, 5]] * 2, range(4), Sampling(max_new_tokens=tokens))
        counts.append(launches.count)
    return counts[1] - counts[0]


class Launches(TorchDispatchMode):
    """Counts the operations that are no views, and the casts that copy."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.count += not function.is_view or (result is not args[0] and function.__name__ == "to.dtype")
        return result


def test_a_token_of_30_layers_takes_at_most_1000_operations_also_with_an_adapter():
    plain = operations_of_one_token(in_bfloat16(num_hidden_layers=30))
    assert plain <= 1000
    assert operations_of_one_token(in_bfloat16(lora_r=2, num_hidden_layers=30)) <= 1.1 * plain


@torch.no_grad()
def test_an_adapter_too_small_for_bfloat16_still_acts_in_sampling():
    model = in_bfloat16(lora_r=2, hidden_size=256, intermediate_size=256)
    layer = model.layers[0].mlp.down_proj
    layer.base.weight.copy_(1 + torch.rand(256, 256))  # from 1 to 2, bfloat16 has steps of 1/128
    layer.lora_A.fill_(1)
    layer.lora_B.fill_(2e-4)  # which moves each weight by a tenth of a step
    merged = decoding._matrix(layer, torch.bfloat16)
    moved = merged.float() - layer.base.weight.bfloat16()
    close(moved.mean(1), torch.full((256,), 8e-4), 1e-4)


def test_a_merged_adapter_samples_what_training_computes(small_limits, monkeypatch):
    monkeypatch.setattr(decoding, "_is_copied", lambda *_: True)
    model = transformer(twins=True, qkv_bias=True)
    make_trainable(model, Config(lora_r=2, lora_target_modules=["q_proj", "v_proj", "down_proj"]))
    for p in model.parameters():
        if p.requires_grad:
            nn.init.normal_(p, std=0.3)
    [completion] = sample(model, [[1, 2, 3]], [0], Sampling(max_new_tokens=8))
    close(
        log_probs(model, [[1, 2, 3]], [completion.ids])[0][0],
        torch.tensor(completion.logps, dtype=torch.float64),
    )
