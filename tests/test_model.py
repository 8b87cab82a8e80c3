"""Each fast path of the model against its slow twin."""

import math
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from plaingrpo import kernels
from plaingrpo import model as model_module
from plaingrpo.collate import collate, next_token_targets, pack, prefix_tree
from plaingrpo.grpo import log_probs
from plaingrpo.model import KVCache, _rotation, sequences

import helpers
from helpers import close, gradients, plain_logps, table_model, transformer

GROUPS = [([1, 2, 3], [[4, 5], [2], [7, 8, 9, 2]]), ([9], [[3, 3, 3], [5, 2]])]
PAIRS = [(prompt, completion) for prompt, completions in GROUPS for completion in completions]


def collated_logps(model, batch):
    targets = next_token_targets(batch)
    hidden = model(batch["input_ids"], batch["position_ids"], batch.get("attention_mask"))
    return model.logps(hidden[targets >= 0], targets[targets >= 0], 0.7)[0]


@pytest.mark.parametrize("layout", ["padded", "padding-free", "packed", "shared", "checkpointed", "lean"])
@pytest.mark.parametrize("tied", [False, True])
def test_every_layout_agrees_with_one_at_a_time(layout, tied, monkeypatch):
    monkeypatch.setattr(model_module, "_VOCAB_TILE", 5)
    model = transformer(tie_word_embeddings=tied, qk_norm=True, qkv_bias=True, pad_token_id=2)
    expected = torch.cat([plain_logps(model, *pair, 0.7) for pair in PAIRS])
    expected_gradients = gradients(model, expected.sin().sum())  # the same sum in any order

    examples = [{"input_ids": p + c, "completion_mask": [0] * len(p) + [1] * len(c)} for p, c in PAIRS]
    model.activation_checkpointing = layout == "checkpointed"
    model.zero_grad()
    monkeypatch.setattr(kernels, "_WORTH_RECOMPUTING", 0)
    monkeypatch.setattr(kernels, "_FEW_TOKENS", 0)
    if layout in ("padded", "padding-free"):
        logps = collated_logps(model, collate(examples, 2, layout == "padding-free", 8))
    elif layout == "packed":
        logps = collated_logps(model, collate(pack(examples, 9), 2))
    else:
        used = kernels.for_training(model) if layout == "lean" else model
        logps, _, mask = log_probs(used, *zip(*PAIRS, strict=True), 0.7)
        logps = logps[mask]
    close(logps.sort().values, expected.sort().values) if layout == "packed" else close(logps, expected)
    logps.sin().sum().backward()
    close({name: p.grad for name, p in model.named_parameters()}, expected_gradients)


def test_the_lean_twin_computes_each_product_once_and_follows_an_edited_block(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_RECOMPUTING", 0)
    monkeypatch.setattr(kernels, "_FEW_TOKENS", 0)
    model, flops = transformer(), []
    for used in (model, kernels.for_training(model)):
        with FlopCounterMode(display=False) as counter:
            log_probs(used, *zip(*PAIRS, strict=True))[0].sum().backward()
        flops.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert flops[0] == flops[1]

    def edited(self, x):
        return self.down_proj(self.gate_proj(x).relu_() * self.up_proj(x) * self.up_proj(x.sin()))

    monkeypatch.setattr(model_module._MLP, "forward", edited)
    expected = gradients(model, log_probs(model, *zip(*PAIRS, strict=True))[0].sum())
    model.zero_grad()
    log_probs(kernels.for_training(model), *zip(*PAIRS, strict=True))[0].sum().backward()
    close({name: p.grad for name, p in model.named_parameters()}, expected)


@pytest.mark.parametrize("is_bfloat16", [False, True])
def test_the_lean_twin_attends_once_and_lets_go_of_the_results(is_bfloat16, monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_RECOMPUTING", 0)
    monkeypatch.setattr(kernels, "_FEW_TOKENS", 0)
    model, results = transformer(dtype=torch.float32), []
    model.bfloat16_compute = is_bfloat16
    expected = gradients(model, log_probs(model, *zip(*PAIRS, strict=True))[0].sum())

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **kwargs or {})
            if "attention" in op.__name__ and "backward" not in op.__name__:
                results.append(weakref.ref(out[0]))
            return out

    model.zero_grad()
    with Watch():
        loss = log_probs(kernels.for_training(model), *zip(*PAIRS, strict=True))[0].sum()
        (loss / 2).backward(retain_graph=True)
        assert [result() for result in results] == [None] * 2 * 3  # layers × calls
        (loss / 2).backward()  # which must compute them again
    close({name: p.grad for name, p in model.named_parameters()}, expected, 1e-5)
    assert [result() for result in results] == [None] * 2 * 2 * 3


def test_attention_whose_results_are_kept_is_asked_for_a_gradient(monkeypatch):
    """Otherwise a GPU's kernels would leave out the log-sums that backward reads."""
    monkeypatch.setattr(kernels, "_WORTH_RECOMPUTING", 0)
    monkeypatch.setattr(kernels, "_FEW_TOKENS", 0)
    attend, asked = torch.nn.functional.scaled_dot_product_attention, []

    def watched(q, *rest):
        asked.append(torch.is_grad_enabled() and q.requires_grad)
        return attend(q, *rest)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    log_probs(kernels.for_training(transformer()), *zip(*PAIRS, strict=True))
    assert asked == [True] * 2 * 3


def test_the_lean_twin_outlasts_zero_grad_and_leaves_a_frozen_head_alone(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_RECOMPUTING", 0)
    model = transformer(tie_word_embeddings=True)
    expected = gradients(model, log_probs(model, *zip(*PAIRS, strict=True))[0].sum())
    lean = kernels.for_training(model)
    model.zero_grad()  # sets .grad to None
    log_probs(lean, *zip(*PAIRS, strict=True))[0].sum().backward()
    close({name: p.grad for name, p in model.named_parameters()}, expected)
    model.lm_head.requires_grad_(False)
    log_probs(lean, *zip(*PAIRS, strict=True))[0].sum().backward()
    close(model.lm_head.weight.grad, expected["embed_tokens.weight"])


@pytest.mark.parametrize("is_intel", [False, True])
@pytest.mark.parametrize("is_edited", [False, True])
@torch.no_grad()
def test_the_decoding_twin_gives_the_same_logits(is_intel, is_edited, monkeypatch):
    for name, value in {"_WORTH_PACKING": 0, "_PANEL": 8, "_IS_INTEL": is_intel}.items():
        monkeypatch.setattr(kernels, name, value)
    model = transformer(dtype=torch.float32, qkv_bias=True, qk_norm=True, rms_norm_eps=0.1)

    def edited(self, x):  # in another order, twice, and on another input
        return self.down_proj(self.up_proj(x.sin()) * self.gate_proj(x).relu_() * self.gate_proj(x))

    if is_edited:
        monkeypatch.setattr(model_module._MLP, "forward", edited)
        block = model.layers[0]
        block.self_attn.k_proj.bias = None
        block.self_attn.v_proj.register_forward_hook(lambda *args: 2 * args[2])
        block.self_attn.q_norm.register_forward_hook(lambda *args: 2 * args[2])
        block.self_attn.k_norm.eps = None
        block.input_layernorm = torch.nn.RMSNorm(model.config.hidden_size, elementwise_affine=False)
    fast = kernels.for_decoding(model)
    for ids in torch.arange(15).view(3, 5), torch.arange(15).view(3, 5).flip(1):
        close(fast.lm_head(fast(ids)[:, -1]), model.lm_head(model(ids)[:, -1]), 1e-5)


@pytest.mark.skipif(not kernels._HAS_ONEDNN, reason="needs an x86 CPU")
@torch.no_grad()
def test_the_decoding_twin_needs_four_products_a_block(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_PACKING", 0)
    monkeypatch.setattr(kernels, "_IS_INTEL", False)
    calls, product = [], kernels._onednn
    monkeypatch.setattr(kernels, "_onednn", lambda *args: calls.append(1) or product(*args))
    model = transformer(dtype=torch.float32)
    kernels.for_decoding(model)(torch.tensor([[1], [2]]))
    assert len(calls) == 4 * len(model.layers)


@pytest.mark.skipif(not kernels._HAS_ONEDNN, reason="needs an x86 CPU")
@pytest.mark.parametrize("few_tokens", [0, 1000])
def test_onednn_products_give_the_same_gradient(few_tokens, monkeypatch):
    model = transformer(dtype=torch.float32, qkv_bias=True)
    expected = gradients(model, log_probs(model, *zip(*PAIRS, strict=True))[0].sum())
    settings = {"_WORTH_RECOMPUTING": 0, "_WORTH_PACKING": 0, "_ONEDNN_IS_FASTER": True}
    for name, value in (settings | {"_FEW_TOKENS": few_tokens}).items():
        monkeypatch.setattr(kernels, name, value)
    model.zero_grad()
    log_probs(kernels.for_training(model), *zip(*PAIRS, strict=True))[0].sum().backward()
    close({name: p.grad for name, p in model.named_parameters()}, expected, 1e-4)


def test_the_tree_holds_each_shared_token_once():
    inputs, indices = prefix_tree([[10, 11, 15], [10, 11, 12, 13], [10, 11, 12], [9]])
    assert inputs["input_ids"].tolist() == [[9, 10, 11, 12, 13, 15]]
    assert inputs["position_ids"].tolist() == [[0, 0, 1, 2, 3, 2]]
    assert indices == [[1, 2, 5], [1, 2, 3, 4], [1, 2, 3], [0]]


tokens = st.lists(st.integers(0, 2), max_size=5)


@given(st.lists(st.tuples(tokens.filter(bool), tokens), min_size=1, max_size=8))
def test_any_tree_equals_one_sequence_at_a_time(pairs):
    model = transformer()
    logps, entropy, mask = log_probs(model, *zip(*pairs, strict=True))
    assert mask.sum(1).tolist() == [len(c) for _, c in pairs] and not (
        logps[~mask].any() or entropy[~mask].any()
    )
    close(logps[mask], torch.cat([plain_logps(model, *pair) for pair in pairs]))
    inputs, _ = prefix_tree([p + c for p, c in pairs])
    assert inputs["input_ids"].numel() == len(
        {tuple((p + c)[: n + 1]) for p, c in pairs for n in range(len(p + c))}
    )


@pytest.mark.parametrize("mix", [(0, 1), (1, 0.3)])
@pytest.mark.parametrize("tied", [False, True])
def test_the_entropy_has_its_gradient(mix, tied, monkeypatch):
    monkeypatch.setattr(model_module, "_VOCAB_TILE", 5)
    model, expected = transformer(tie_word_embeddings=tied), 0
    for prompt, ids in PAIRS:
        logits = model.lm_head(model(torch.tensor([prompt + ids])))[0, len(prompt) - 1 : -1] / 0.7
        drawn = torch.distributions.Categorical(logits=logits)
        expected += mix[0] * drawn.log_prob(torch.tensor(ids)).sum() + mix[1] * drawn.entropy().square().sum()
    logps, entropy, _ = log_probs(model, *zip(*PAIRS, strict=True), 0.7)
    actual = mix[1] * entropy.square().sum() + (logps.sum() if mix[0] else 0)
    close(gradients(model, actual), gradients(model, expected))


@given(st.lists(st.integers(0, 5), min_size=1, max_size=14))
def test_sequences_follow_the_one_rule(positions):
    seen = {}
    for context, run in sequences(positions, range(len(positions))):
        seen |= {i: context + run[:n] for n, i in enumerate(run)}
    assert seen == {
        i: [j for j in range(i) if positions[j] < min(positions[j + 1 : i + 1])]
        for i in range(len(positions))
    }


def test_packed_sequences_cannot_see_each_other_through_an_all_ones_mask():
    model, outputs = transformer(), []
    for first in ([1, 2, 3], [7, 8, 9]):
        batch = collate([{"input_ids": first}, {"input_ids": [4, 5]}], padding_free=True)
        assert batch["attention_mask"].all()
        outputs.append(model(batch["input_ids"], batch["position_ids"], batch["attention_mask"])[0, 3:])
    close(outputs[0], outputs[1], 0)
    close(outputs[0], model(torch.tensor([[4, 5]]))[0])


@pytest.mark.parametrize("pad", [0, 5, 16])
def test_left_padding_is_not_attended_and_shifts_no_position(pad, monkeypatch):
    model, seen = transformer(), []
    monkeypatch.setattr(model_module, "_rotation", lambda *args: seen.append(args[1]) or _rotation(*args))
    ids, mask = torch.tensor([[pad] * 3 + [5, 6], [1, 2, 3, 4, 5]]), torch.tensor([[0, 0, 0, 1, 1], [1] * 5])
    hidden = model(ids, attention_mask=mask)
    assert seen[0][0, 3:].tolist() == [0, 1]
    close(hidden[0, 3:], model(torch.tensor([[5, 6]]))[0])
    close(model(ids, torch.arange(5).expand(2, 5), mask)[0, 3:], hidden[0, 3:])
    assert all(x.isfinite().all() for x in gradients(model, hidden[mask.bool()].sum()).values())


@pytest.mark.parametrize("pieces", [[3, 1, 1, 1, 1], [1, 2, 1, 1, 1, 1], [2, 5]])
def test_cached_equals_uncached(pieces):
    model, ids = transformer(), torch.tensor([[3, 1, 4, 1, 5, 9, 2], [2, 7, 1, 8, 2, 8, 1]])
    cache, positions = KVCache(model, 2, 7), torch.arange(7).expand(2, 7)
    steps = zip(ids.split(pieces, 1), positions.split(pieces, 1), strict=True)
    with torch.no_grad():
        close(torch.cat([model(x, at, cache=cache) for x, at in steps], 1), model(ids))


def test_exactly_the_completion_tokens_are_scored():
    model = table_model([[0.7 if j == (i + 1) % 4 else 0.1 for j in range(4)] for i in range(4)])
    close(log_probs(model, [[0, 1]], [[2, 3]])[0], [[-0.356675, -0.356675]], 1e-6)


def test_temperature_is_in_the_log_prob_and_the_entropy():
    logps, entropy, _ = log_probs(table_model([[0.75, 0.25]] * 2), [[1]], [[0]], 0.5)
    close(logps, [[-0.105361]], 1e-6)
    close(entropy, [[0.325083]], 1e-6)


def test_entropy_across_tiles(monkeypatch):
    monkeypatch.setattr(model_module, "_VOCAB_TILE", 4)
    model = transformer()
    hidden = 30 * model(torch.tensor([[1, 2, 3]]))[0]  # peaked, so that some tiles hold almost nothing
    expected = torch.distributions.Categorical(logits=model.lm_head(hidden)).entropy()
    close(model.logps(hidden, torch.tensor([0, 5, 16]))[1], expected)


def test_lookups_give_the_pad_row_no_gradient():
    model = transformer(pad_token_id=2)
    rows = gradients(model, plain_logps(model, [1, 2, 3], [4]).sum())["embed_tokens.weight"]
    assert rows.any(1).nonzero().flatten().tolist() == [1, 3]


def test_bfloat16_keeps_positions_and_the_softmax_exact(monkeypatch):
    model, seen = transformer(dtype=torch.float32, vocab_size=50_000), []
    model.bfloat16_compute = True
    model.lm_head.weight.detach().zero_()
    monkeypatch.setattr(model_module, "_rotation", lambda *args: seen.append(_rotation(*args)) or seen[-1])
    hidden = model(torch.tensor([[1, 1]]), torch.tensor([[256, 257]]))[0]
    close(seen[0][0][0, :, 0, 0], [math.cos(256), math.cos(257)], 1e-6)
    close(model.logps(hidden, torch.tensor([0, 7]))[0], [-10.819778] * 2, 2e-6)


@pytest.mark.parametrize(("room", "made_again"), [(0, 17), (3 * 12, 7), (3 * 17, 0)])
def test_backward_makes_again_only_the_logits_that_it_had_no_room_for(room, made_again, monkeypatch):
    monkeypatch.setattr(model_module, "_VOCAB_TILE", 5)
    monkeypatch.setattr(model_module, "_MANY_LOGITS", room)
    model, targets = transformer(), torch.tensor([0, 7, 16])
    hidden = model.embed_tokens.weight[:3].detach().requires_grad_()
    inputs = hidden, model.lm_head.weight
    expected = torch.autograd.grad(model.lm_head(hidden).log_softmax(1)[range(3), targets].sum(), inputs)
    total = model.logps(hidden, targets)[0].sum()
    for columns in made_again, 17:  # the first pass uses up what was kept
        with FlopCounterMode(display=False) as counter:
            actual = torch.autograd.grad(total, inputs, retain_graph=True)
        close(actual[0], expected[0])
        close(actual[1], expected[1])
        assert counter.get_total_flops() == 2 * hidden.numel() * (2 * 17 + columns)


def test_no_tensor_holds_tokens_by_vocabulary_or_the_square_of_a_pack():
    class Largest(TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            self.size = max(self.size, out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    model = transformer(vocab_size=20_000, dtype=torch.float32)
    prompts, completions = [[n // 8] * 40 for n in range(64)], [[n] * 50 for n in range(64)]
    with Largest() as largest:
        log_probs(model, prompts, completions)[0].sum().backward()
    assert largest.size <= 3200 * model_module._VOCAB_TILE < 3456**2  # scored tokens, and the pack


def test_bad_inputs_are_refused(model):
    with pytest.raises(ValueError, match="text-only"):
        helpers.open_model(model)(torch.tensor([[1]]), pixel_values=[torch.zeros(1)])
    with pytest.raises(ValueError, match="position_ids"):
        transformer()(torch.tensor([[1]]), cache=KVCache(transformer(), 1, 4))
