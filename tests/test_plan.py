"""Batch arithmetic."""

import math
import re

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from plaingrpo import UserError
from plaingrpo.grpo import Config
from plaingrpo.plan import Plan

import helpers


def batch_sizes(cfg, ranks):
    cfg = cfg.for_ranks(ranks)
    return cfg.per_device_train_batch_size, Plan(cfg, 1000, ranks).batch_size


small = st.integers(1, 4)


def test_the_generation_batch_must_divide_by_batch_size_times_ranks():
    cfg = Config(generation_batch_size=12, per_device_train_batch_size=4, num_generations=2)
    assert batch_sizes(cfg, ranks=1) == (4, 12)
    with pytest.raises(UserError, match=r"12 completions.*multiple of 8.*2 ranks"):
        batch_sizes(cfg, ranks=2)


def test_explicit_sizes_are_refused_and_never_adjusted():
    with pytest.raises(UserError, match=r"12 completions.*multiple of 8"):
        batch_sizes(Config(steps_per_generation=3, per_device_train_batch_size=4), ranks=1)
    with pytest.raises(UserError, match="num_generations 8"):
        batch_sizes(Config(generation_batch_size=12, per_device_train_batch_size=4), ranks=1)
    with pytest.raises(UserError, match="not both"):
        Config(generation_batch_size=8, steps_per_generation=1)


def test_an_impossible_default_is_mended_aloud_and_the_plan_is_one_line(base, capsys):
    helpers.run(base, per_device_train_batch_size=3, gradient_accumulation_steps=2, max_steps=1)
    out = capsys.readouterr().out
    assert "per_device_train_batch_size is set to 4" in out
    assert "Plan: 2 prompts × 4 = 8 completions at a time; 2 micro-batches of 4 in an update; 1 update" in out
    assert batch_sizes(Config(per_device_train_batch_size=1, gradient_accumulation_steps=8), 1) == (1, 8)


@given(b=small, W=small, K=small, S=small, mu=small, G=st.integers(2, 4), rows=st.integers(1, 40))
def test_updates_take_the_rows_that_a_micro_step_simulation_gives(b, W, K, S, mu, G, rows):
    B = b * W * S
    assume(B % G == 0 and rows >= B // G)
    options = {"per_device_train_batch_size": b, "gradient_accumulation_steps": K, "steps_per_generation": S}
    plan = Plan(Config(**options, num_iterations=mu, num_generations=G, num_train_epochs=2), rows, W)
    generations, expected = rows // (B // G), []
    for epoch in range(2):
        micro = [
            [(epoch * generations + j // (S * mu), j % S * b * W + n) for n in range(b * W)]
            for j in range(generations * S * mu)
        ]
        expected += [[row for m in micro[j : j + K] for row in m] for j in range(0, len(micro), K)]
        prompts = [p for g in range(generations) for p in plan.rows(epoch * generations + g)]
        assert len(set(prompts)) == len(prompts) == generations * B // G
    size = B // next(plan.portions(0)).count
    updates = [list(plan.portions(step)) for step in range(plan.steps)]
    assert [
        [(p.batch_number, p.index * size + n) for p in parts for n in range(size)] for parts in updates
    ] == expected
    assert [p.batch_number for parts in updates for p in parts if p.is_new] == list(range(2 * generations))


@given(b=st.integers(1, 9), W=small, G=st.integers(2, 9), B=st.integers(1, 100))
def test_every_suggested_size_works(b, W, G, B):
    options = {"per_device_train_batch_size": b, "num_generations": G}
    assume(B % math.lcm(b * W, G))
    with pytest.raises(UserError) as error:
        batch_sizes(Config(**options, generation_batch_size=B), W)
    size = int(re.search(r"multiple of (\d+)", str(error.value))[1])
    assert batch_sizes(Config(**options, generation_batch_size=size), W) == (b, size)


def test_prompts_are_shuffled_anew_each_epoch_unless_asked_not_to():
    def order(**options):
        plan = Plan(Config(**options), rows=10)
        return [row for generation in range(20) for row in plan.rows(generation)]

    assert order(shuffle_dataset=False) == [*range(10)] * 2
    assert order()[:10] != order()[10:] and order() == order() != order(seed=1)


def test_too_little_data_is_refused():
    with pytest.raises(ValueError, match=r"takes 4 prompts.*has 3"):
        Plan(Config(gradient_accumulation_steps=4), rows=3)
