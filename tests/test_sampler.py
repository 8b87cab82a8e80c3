import math
from collections import Counter

import pytest
import torch

from plaingrpo import sampler
from plaingrpo.fast import Memory
from plaingrpo.sampler import Sampling, sample

import helpers
from helpers import close, plain_logps, table_model, transformer

PROMPTS = [[1, 2, 3]] * 3 + [[4]] * 2 + [[5, 6, 7, 8, 9]] * 3


def draw(model, prompts, seeds=None, **how):
    return sample(model, prompts, seeds or range(len(prompts)), Sampling(**how))


def chain(*following):
    """Token i is followed by `following[i]`, almost surely."""
    return table_model([[1.0 if j == n else 1e-30 for j in range(len(following))] for n in following])


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_log_probs_equal_one_full_pass(temperature, twins):
    model = transformer(twins=twins)
    completions = draw(model, PROMPTS, max_new_tokens=8, temperature=temperature, stop_ids={0, 1, 2})
    assert len({len(c.ids) for c in completions}) > 2  # so rows were dropped on the way
    for c in completions:
        close(plain_logps(model, c.prompt_ids, c.ids, temperature), c.logps)


def test_the_float32_decoding_kernels_compute_the_same():
    model = transformer(
        twins=True, dtype=torch.float32, vocab_size=300, hidden_size=256, intermediate_size=256, mlp_bias=True
    )
    for p in model.parameters():
        p.detach().mul_(0.2)
    for c in draw(model, PROMPTS, max_new_tokens=4):
        close(plain_logps(model, c.prompt_ids, c.ids), c.logps, 2e-5)
    assert type(model.lm_head) is type(model.layers[0].mlp.up_proj) is torch.nn.Linear
    model.layers[0].mlp.up_proj.register_forward_hook(lambda *args: 3 * args[2])  # is not bypassed
    [c] = draw(model, PROMPTS[:1], max_new_tokens=4)
    close(plain_logps(model, c.prompt_ids, c.ids), c.logps, 2e-5)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"temperature": 0.5}, [25 / 38, 9 / 38, 4 / 38]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0.75}, [0.625, 0.375, 0]),
        ({"top_p": 0.85}, [0.5, 0.3, 0.2]),
        ({"top_p": 1e-9}, [1, 0, 0]),
        ({"min_p": 0.5}, [0.625, 0.375, 0]),
        ({"min_p": 0.5, "temperature": 0.5}, [1, 0, 0]),
        ({"temperature": 0}, [1, 0, 0]),
    ],
)
def test_it_draws_from_the_distribution_that_it_reports(how, expected):
    n = 8000
    completions = draw(table_model([[0.5, 0.3, 0.2]] * 3), [[0]] * n, max_new_tokens=2, batch_size=n, **how)
    counts = Counter(tuple(c.ids) for c in completions)
    for a in range(3):
        for b in range(3):  # pairs, so that the two draws must be independent too
            p = expected[a] * expected[b]
            assert abs(counts[a, b] - n * p) <= 4 * math.sqrt(n * p * (1 - p))
    assert all(math.exp(c.logps[0]) == pytest.approx(expected[c.ids[0]], abs=1e-12) for c in completions)


def test_samples_depend_on_their_seed_alone():
    model, prompts = table_model([[1 / 16] * 16] * 16), [[0]] * 8

    def ids(**options):
        return [tuple(c.ids) for c in draw(model, prompts, max_new_tokens=16, **options)]

    assert len(set(ids())) == 8
    assert ids() == ids(batch_size=4) == ids(batch_size=1) == ids(seeds=range(7, -1, -1))[::-1]
    assert not set(ids()) & set(ids(seeds=range(8, 16)))


@pytest.mark.parametrize(
    ("following", "ids", "reason"),
    [
        ((5, 0, 0, 0, 0, 3, 0, 0), [5, 3], "stop"),
        ((5, 0, 0, 0, 0, 6, 2, 0), [5, 6, 2], "stop"),
        ((5, 0, 0, 0, 0, 6, 7, 0), [5, 6, 7], "length"),
    ],
)
def test_why_a_row_ended(following, ids, reason):
    [completion] = draw(chain(*following), [[0]], max_new_tokens=3, stop_ids={2, 3})
    assert (completion.ids, completion.finish_reason) == (ids, reason)


def test_an_unlikely_stop_token_keeps_its_log_prob():
    completions = draw(table_model([[0.99, 0.01]] * 2), [[0]] * 64, max_new_tokens=20, stop_ids={1})
    assert {round(c.logps[-1], 6) for c in completions if c.finish_reason == "stop"} == {-4.605170}


def test_a_stop_string_may_span_tokens():
    how = {"stop_strings": ["zz", "cd"], "decode": lambda ids: "".join(["a", "b", "c", "d!"][n] for n in ids)}
    [completion] = draw(chain(1, 2, 3, 0), [[0]], max_new_tokens=9, **how)
    assert (completion.ids, completion.finish_reason) == ([1, 2, 3], "stop_string")


def test_a_prompt_is_prefilled_once_and_finished_completions_cost_nothing(twins, passes):
    model = transformer(twins=twins)
    completions = draw(model, PROMPTS, max_new_tokens=8, stop_ids={0, 1, 2})
    sizes = [shape.numel() for shape in passes]
    assert sizes[0] == 3 + 1 + 5
    assert sum(sizes[1:]) == sum(len(c.ids) - 1 for c in completions)


def test_a_prefix_that_groups_share_is_prefilled_once(twins, passes):
    model = transformer(twins=twins)
    prompts = [[7, 8, 9, 1, 2], [7, 8, 9, 3], [7, 8], [7, 8, 9, 3]]
    completions = draw(model, prompts, max_new_tokens=40)
    assert passes[0] == (1, 6)
    for c in completions:
        close(plain_logps(model, c.prompt_ids, c.ids), c.logps)


def test_a_group_holds_one_copy_of_its_prompt():
    memory = Memory()
    sample(transformer(twins=True), [[1] * 100] * 8, range(8), Sampling(max_new_tokens=4), memory)
    assert memory._cache._prompts[0].shape[1:3] == (2, 100)  # one prompt's two heads
    assert memory._cache._own[0].shape[3] < 100


def test_a_later_turn_reads_only_its_new_tokens(passes):
    model, memory = transformer(twins=True), Memory()
    how, prompts, firsts = Sampling(max_new_tokens=6, stop_ids={0, 1}), PROMPTS, []
    for turn in range(4):
        seeds = [f"{turn} {n}" for n in range(len(prompts))]
        passes.clear()
        completions = sample(model, prompts, seeds, how, memory)
        firsts.append(tuple(passes[0]))
        assert [c.ids for c in completions] == [c.ids for c in sample(transformer(), prompts, seeds, how)]
        for c in completions:
            close(plain_logps(model, c.prompt_ids, c.ids), c.logps)
        replies = [[3] * (20 if turn == n == 2 else n % 3) for n in range(len(prompts))]
        prompts = [c.prompt_ids + c.ids + reply for c, reply in zip(completions, replies, strict=True)][:0:-1]
    assert firsts == [(1, 9), (7, 3), (6, 3), (5, 16)]  # [sequences, tokens] of each turn's first pass


@pytest.mark.parametrize("second_has_twins", [False, True])
def test_a_memory_samples_from_the_model_that_it_is_given(twins, second_has_twins):
    memory, how = Memory(), Sampling(max_new_tokens=6)
    [first] = sample(transformer(0, twins=twins), [[1, 2]], [0], how, memory)
    second = transformer(1, twins=second_has_twins)
    [c] = sample(second, [[1, 2, *first.ids, 3]], [0], how, memory)
    close(plain_logps(second, c.prompt_ids, c.ids), c.logps)


def test_the_batch_size_bounds_the_cache(twins, monkeypatch):
    rows, real = [], sampler.prefix_tree
    monkeypatch.setattr(sampler, "prefix_tree", lambda prompts: rows.append(len(prompts)) or real(prompts))
    draw(transformer(twins=twins), PROMPTS, max_new_tokens=2, batch_size=3)
    assert rows == [3, 3, 2]


def test_a_token_without_probability_is_never_drawn(monkeypatch):
    """Even if rounding makes the CDF rise at it, as a GPU's can. Here it rises by far more."""
    cumsum = torch.Tensor.cumsum
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda x, dim: cumsum(x + 0.2 * x.is_floating_point(), dim))
    completions = draw(table_model([[0.2, 0.5, 0.3]] * 3), [[0]] * 64, max_new_tokens=4, top_k=2)
    assert {token for c in completions for token in c.ids} == {1, 2}


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_model_is_reported(temperature):
    model = transformer()
    model.norm.weight.detach().fill_(math.nan)
    with pytest.raises(ValueError, match="not finite"):
        draw(model, PROMPTS, max_new_tokens=2, temperature=temperature)


def test_a_model_that_was_cast_to_bfloat16_still_gives_whole_ids():
    model = helpers.transformer(vocab_size=1000).bfloat16()
    [completion] = sample(model, [[1]], [0], Sampling(max_new_tokens=30))
    assert any(token > 512 and token % 2 for token in completion.ids)  # which bfloat16 cannot hold
