"""The product against an independent implementation, finite differences and exact expectations."""

import copy
import itertools
import math
import random
from dataclasses import asdict

import pytest
import torch

from plaingrpo.grpo import Config, advantages, grpo_loss, token_weights
from plaingrpo.model import stored_name

import helpers
import oracle
from helpers import close

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ARCHITECTURES = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"qkv_bias": True, "o_bias": True, "mlp_bias": True},
    "qwen3": {"qk_norm": True, "rope_theta": 1e6},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "llama3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}},
}


def arrays(model):
    return {name: p.detach().numpy().copy() for name, p in model.named_parameters()}


def padded(rows):
    return torch.tensor([row + [math.nan] * (5 - len(row)) for row in rows], dtype=torch.float64)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_forward_pass(name):
    model, ids = helpers.transformer(**ARCHITECTURES[name]), [3, 1, 4, 1, 5, 9, 2, 6]
    expected = oracle.logits(arrays(model), asdict(model.config), ids)
    close(model.lm_head(model(torch.tensor([ids])))[0], torch.tensor(expected))


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages(scale):
    rng = random.Random(0)
    for _ in range(50):
        groups = [rng.choice([7, -2, 30, 4]) for _ in range(12)]
        rewards = [rng.choice([None, 1.0, 0.0, rng.gauss(0, 3)]) for _ in groups]
        given = torch.tensor([math.nan if r is None else r for r in rewards], dtype=torch.float64)
        close(advantages(given, torch.tensor(groups), scale), oracle.advantages(rewards, groups, scale))


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "bnpo", "cispo"])
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize(
    "more",
    [
        {},
        {"epsilon": 0.1, "epsilon_high": 1.1, "beta": 0.3},
        {"delta": 1.3, "beta": 0.3, "use_bias_correction_kl": False},
    ],
)
def test_loss_and_its_gradient(loss_type, level, more):
    options = {"max_completion_length": 7, "per_device_train_batch_size": 3} | more
    cfg, rng = Config(loss_type=loss_type, importance_sampling_level=level, **options), random.Random(1)
    new, old, ref = ([[rng.uniform(-3, -1) for _ in range(n)] for n in (5, 1, 0, 3, 2, 4)] for _ in range(3))
    A, leaf = [1.0, -0.7, 0.4, -1.2, 0.9, 0.0], padded(new).requires_grad_()
    mask, given = ~leaf.isnan(), torch.tensor(A, dtype=torch.float64)
    loss = grpo_loss(leaf, padded(old), padded(ref), given, mask, token_weights(mask, cfg), cfg).total
    close(loss, oracle.loss(new, old, ref, A, asdict(cfg)))

    loss.backward()
    assert not leaf.grad[~mask].any()
    for i, t in mask.nonzero().tolist():
        sides = []
        for step in (1e-6, -1e-6):
            moved = copy.deepcopy(new)
            moved[i][t] += step
            sides.append(oracle.loss(moved, old, ref, A, asdict(cfg), held=new))
        close(leaf.grad[i, t], (sides[0] - sides[1]) / 2e-6, 1e-8)


def test_a_real_update_follows_the_oracles_finite_differences(base, model):
    """With a huge Adam epsilon and the same rate, an update is minus the gradient."""
    prompt, completions, rewards = [11, 12, 13], [[20, 21, 2], [2], [30, 31, 32, 33], [40, 2]], [1, 0, 0.5, 0]
    group = {"prompt_ids": prompt, "completion_ids": completions, "rewards": rewards}
    options = {"replay": helpers.write_rows("replay.jsonl", [group]), "per_device_train_batch_size": 4}
    options |= {"max_steps": 1, "temperature": 0.8, "max_grad_norm": 0}
    after = helpers.run(base, **options, adam_epsilon=1e12, learning_rate=1e12).weights

    start = helpers.open_model(model)
    weights, sizes, rng = arrays(start), asdict(start.config), random.Random(0)
    old = [oracle.logps(weights, sizes, prompt, ids, 0.8) for ids in completions]
    A = oracle.advantages(rewards, [0] * 4, "group")
    for name in weights:
        place = (12, 3) if "embed" in name else tuple(rng.randrange(n) for n in weights[name].shape)
        sides = []
        for step in (1e-5, -1e-5):
            moved = copy.deepcopy(weights)
            moved[name][place] += step
            new = [oracle.logps(moved, sizes, prompt, ids, 0.8) for ids in completions]
            sides.append(oracle.loss(new, old, None, A, asdict(Config())))
        close(
            weights[name][place] - after[stored_name(start, name)][place], (sides[0] - sides[1]) / 2e-5, 1e-8
        )


def test_the_expected_update_is_the_gradient_of_the_expected_reward():
    """Over every group of G = 2 on a vocabulary of 3. A group's own mean as baseline scales it by 1 - 1/G."""
    model, reward = helpers.transformer(vocab_size=3), lambda ids: float(ids[0] == ids[1]) + 0.3 * ids[0]
    completions = [list(ids) for ids in itertools.product(range(3), repeat=2)]
    cfg, mask = Config(loss_type="dr_grpo", max_completion_length=2), torch.ones(2, 2, dtype=torch.bool)

    def logps(ids):
        return model.logps(model(torch.tensor([[1, *ids]]))[0, :-1], torch.tensor(ids))[0]

    expected_loss = 0
    for pair in itertools.product(completions, repeat=2):
        scored = torch.stack([logps(ids) for ids in pair])
        A = advantages(
            torch.tensor([reward(ids) for ids in pair], dtype=torch.float64), torch.zeros(2), "none"
        )
        loss = grpo_loss(scored, None, None, A, mask, token_weights(mask, cfg), cfg).total
        expected_loss += scored.sum().exp().detach() * loss
    expected_reward = sum(
        helpers.plain_logps(model, [1], ids).sum().exp() * reward(ids) for ids in completions
    )
    close(helpers.gradients(model, expected_loss), helpers.gradients(model, -expected_reward / 2 / 2))
