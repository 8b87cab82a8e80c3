"""The model's definitions. Tests that take `twins` run once more, on the fast model."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plaingrpo import model as model_module
from plaingrpo.collate import collate, next_token_targets, pack, prefix_tree
from plaingrpo.grpo import log_probs
from plaingrpo.model import KVCache, _angles, sequences

import helpers
from helpers import close, gradients, plain_logps, table_model, transformer

GROUPS = [([1, 2, 3], [[4, 5], [2], [7, 8, 9, 2]]), ([9], [[3, 3, 3], [5, 2]])]
PAIRS = [(prompt, completion) for prompt, completions in GROUPS for completion in completions]


def collated_logps(model, batch):
    targets = next_token_targets(batch)
    hidden = model(batch["input_ids"], batch["position_ids"], batch.get("attention_mask"))
    return model.logps(hidden[targets >= 0], targets[targets >= 0], 0.7)[0]


@pytest.mark.parametrize("layout", ["padded", "padding-free", "packed", "shared", "checkpointed"])
@pytest.mark.parametrize("tied", [False, True])
def test_every_layout_agrees_with_one_at_a_time(layout, tied, twins):
    shape = {"tie_word_embeddings": tied, "qk_norm": True, "qkv_bias": True, "pad_token_id": 2}
    model = transformer(**shape)
    expected = torch.cat([plain_logps(model, *pair, 0.7) for pair in PAIRS])
    expected_gradients = gradients(model, expected.sin().sum())  # the same sum in any order

    examples = [{"input_ids": p + c, "completion_mask": [0] * len(p) + [1] * len(c)} for p, c in PAIRS]
    model = transformer(twins=twins, **shape)
    model.activation_checkpointing = layout == "checkpointed"
    if layout in ("padded", "padding-free"):
        logps = collated_logps(model, collate(examples, 2, layout == "padding-free", 8))
    elif layout == "packed":
        logps = collated_logps(model, collate(pack(examples, 9), 2))
    else:
        logps, _, mask = log_probs(model, *zip(*PAIRS, strict=True), 0.7)
        logps = logps[mask]
    close(logps.sort().values, expected.sort().values) if layout == "packed" else close(logps, expected)
    logps.sin().sum().backward()
    close({name: p.grad for name, p in model.named_parameters()}, expected_gradients)


def test_the_tree_holds_each_shared_token_once():
    inputs, indices = prefix_tree([[10, 11, 15], [10, 11, 12, 13], [10, 11, 12], [9]])
    assert inputs["input_ids"].tolist() == [[9, 10, 11, 12, 13, 15]]
    assert inputs["position_ids"].tolist() == [[0, 0, 1, 2, 3, 2]]
    assert indices == [[1, 2, 5], [1, 2, 3, 4], [1, 2, 3], [0]]


tokens = st.lists(st.integers(0, 2), max_size=5)


@given(st.lists(st.tuples(tokens.filter(bool), tokens), min_size=1, max_size=8), st.booleans())
def test_any_tree_equals_one_sequence_at_a_time(pairs, twins):
    model = transformer()
    logps, entropy, mask = log_probs(transformer(twins=twins), *zip(*pairs, strict=True))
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
def test_the_entropy_has_its_gradient(mix, tied, twins):
    model, expected = transformer(twins=twins, tie_word_embeddings=tied), 0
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


def test_packed_sequences_cannot_see_each_other_through_an_all_ones_mask(twins):
    model, outputs = transformer(twins=twins), []
    for first in ([1, 2, 3], [7, 8, 9]):
        batch = collate([{"input_ids": first}, {"input_ids": [4, 5]}], padding_free=True)
        assert batch["attention_mask"].all()
        outputs.append(model(batch["input_ids"], batch["position_ids"], batch["attention_mask"])[0, 3:])
    close(outputs[0], outputs[1], 0)
    close(outputs[0], model(torch.tensor([[4, 5]]))[0])


@pytest.mark.parametrize("pad", [0, 5, 16])
def test_left_padding_is_not_attended_and_shifts_no_position(pad, monkeypatch):
    model, seen = transformer(), []
    monkeypatch.setattr(model_module, "_angles", lambda *args: seen.append(args[1]) or _angles(*args))
    ids, mask = torch.tensor([[pad] * 3 + [5, 6], [1, 2, 3, 4, 5]]), torch.tensor([[0, 0, 0, 1, 1], [1] * 5])
    hidden = model(ids, attention_mask=mask)
    assert seen[0][0, 3:].tolist() == [0, 1]
    close(hidden[0, 3:], model(torch.tensor([[5, 6]]))[0])
    close(model(ids, torch.arange(5).expand(2, 5), mask)[0, 3:], hidden[0, 3:])
    assert all(x.isfinite().all() for x in gradients(model, hidden[mask.bool()].sum()).values())


@pytest.mark.parametrize("pieces", [[3, 1, 1, 1, 1], [1, 2, 1, 1, 1, 1], [2, 5]])
def test_cached_equals_uncached(pieces, twins):
    model, ids = transformer(twins=twins), torch.tensor([[3, 1, 4, 1, 5, 9, 2], [2, 7, 1, 8, 2, 8, 1]])
    cache, positions = KVCache(model, 2, 7), torch.arange(7).expand(2, 7)
    steps = zip(ids.split(pieces, 1), positions.split(pieces, 1), strict=True)
    with torch.no_grad():
        close(torch.cat([model(x, at, cache=cache) for x, at in steps], 1), model(ids))


@torch.no_grad()
def test_a_cache_takes_packed_prompts_and_copies_and_drops_slots(twins):
    model = transformer(twins=twins)
    cache = KVCache(model, 3, 5)
    model(torch.tensor([[1, 2, 3, 4, 5]]), torch.tensor([[0, 1, 2, 1, 0]]), cache=cache)  # 1 2 3, 1 4 and 5
    cache.select([1, 0, 1])
    hidden = model(torch.tensor([[6], [7], [8]]), torch.tensor([[2], [3], [2]]), cache=cache)
    for states, ids in zip(hidden, [[1, 4, 6], [1, 2, 3, 7], [1, 4, 8]], strict=True):
        close(states[0], model(torch.tensor([ids]))[0, -1])
    cache.select([2])
    hidden = model(torch.tensor([[9]]), torch.tensor([[3]]), cache=cache)
    close(hidden[0, 0], model(torch.tensor([[1, 4, 8, 9]]))[0, -1])


def test_exactly_the_completion_tokens_are_scored():
    model = table_model([[0.7 if j == (i + 1) % 4 else 0.1 for j in range(4)] for i in range(4)])
    close(log_probs(model, [[0, 1]], [[2, 3]])[0], [[-0.356675, -0.356675]], 1e-6)


def test_temperature_is_in_the_log_prob_and_the_entropy():
    logps, entropy, _ = log_probs(table_model([[0.75, 0.25]] * 2), [[1]], [[0]], 0.5)
    close(logps, [[-0.105361]], 1e-6)
    close(entropy, [[0.325083]], 1e-6)


def test_the_entropy_of_a_peaked_distribution(twins):
    model = transformer(twins=twins)
    hidden = 30 * model(torch.tensor([[1, 2, 3]]))[0]  # peaked, so that some tiles hold almost nothing
    expected = torch.distributions.Categorical(logits=model.lm_head(hidden)).entropy()
    close(model.logps(hidden, torch.tensor([0, 5, 16]))[1], expected)


def test_bfloat16_keeps_positions_and_the_softmax_exact(monkeypatch):
    model, seen = transformer(dtype=torch.float32, vocab_size=50_000), []
    model.bfloat16_compute = True
    model.lm_head.weight.detach().zero_()
    monkeypatch.setattr(model_module, "_angles", lambda *args: seen.append(_angles(*args)) or seen[-1])
    hidden = model(torch.tensor([[1, 1]]), torch.tensor([[256, 257]]))[0]
    close(seen[0][0, 0, :, 0].cos(), [math.cos(256), math.cos(257)], 1e-6)
    close(model.logps(hidden, torch.tensor([0, 7]))[0], [-10.819778] * 2, 2e-6)


def test_bad_inputs_are_refused(model):
    with pytest.raises(ValueError, match="text-only"):
        helpers.open_model(model)(torch.tensor([[1]]), pixel_values=[torch.zeros(1)])
    with pytest.raises(ValueError, match="position_ids"):
        transformer()(torch.tensor([[1]]), cache=KVCache(transformer(), 1, 4))


def test_the_pad_tokens_embedding_gets_its_true_gradient(twins):
    model = transformer(twins=twins, pad_token_id=3)
    weight = model.embed_tokens.weight

    def total():
        return log_probs(model, [[1, 3, 2]], [[4, 5]])[0].sum()

    total().backward()
    with torch.no_grad():
        weight[3, 0] += 1e-6
        above = total()
        weight[3, 0] -= 2e-6
        slope = (above - total()) / 2e-6
    assert abs(slope) > 1e-3
    close(weight.grad[3, 0], slope, 1e-7)
