"""All of GRPO in one file. It teaches a model to answer sums rightly and briefly, and saves it.

    python examples/minimal.py                                       a tiny model, offline
    python examples/minimal.py HuggingFaceTB/SmolLM2-135M-Instruct   any MODEL, and then perhaps a DTYPE

docs/derivation.md says why it works. With a constant rate and no shuffling, `train` in grpo.py reaches the
same weights. It adds micro-batches, the other options, logs, checkpoints and evaluation.

Shapes: P prompts with a group of G completions each, so N = P G in all; T tokens in the longest.
"""

import argparse
import copy
import random
import re
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plaingrpo.command import exit_status
from plaingrpo.config import Config
from plaingrpo.lab import taught_model
from plaingrpo.model import Transformer
from plaingrpo.models import Chat, Loaded, load, save
from plaingrpo.sampler import Sampling, sample

Ids = list[list[int]]  # the tokens of N prompts, or of N completions

# ---------------------------------------------------------------------------- the algorithm


def advantages(rewards: Tensor) -> Tensor:
    """How much better each completion is than its group. Rewards and advantages are [P, G].

    A = (R - mean R) / (std R + 1e-4), with the group's mean and std. The std divides by G - 1.
    """
    centred = rewards - rewards.mean(1, keepdim=True)
    return centred / (rewards.std(1, keepdim=True) + 1e-4)


def log_probs(model: Transformer, prompts: Ids, completions: Ids) -> tuple[Tensor, Tensor]:
    """log π of each completion token, and a mask that is false on the padding after it. [N, T], on the CPU.

    `model.lm_head(model(ids))` turns ids [sequences, tokens] into logits [sequences, tokens, vocabulary].
    """
    pairs = list(zip(prompts, completions, strict=True))
    sequences = [torch.tensor(prompt + completion) for prompt, completion in pairs]
    ids = pad_sequence(sequences, batch_first=True).to(model.device)  # no token sees the padding after it
    logits = model.lm_head(model(ids[:, :-1]))  # those at each token predict the next one
    all_logps = logits.log_softmax(2)
    next_logps = all_logps.gather(2, ids[:, 1:, None]).squeeze(2).cpu()  # of the tokens that came next

    logps = []
    masks = []
    for n, (prompt, completion) in enumerate(pairs):
        start = len(prompt) - 1
        logps.append(next_logps[n, start : start + len(completion)])
        masks.append(torch.ones(len(completion), dtype=torch.bool))
    return pad_sequence(logps, batch_first=True), pad_sequence(masks, batch_first=True)


def grpo_loss(
    logps: Tensor, old_logps: Tensor, ref_logps: Tensor, A: Tensor, mask: Tensor, cfg: Config
) -> Tensor:
    """One number: the mean of p + β k over all tokens in the mask. A is [N], and the rest are [N, T].

    p = -min(ρ A, clip(ρ, 1 - ε, 1 + ε) A)     with ρ = π / π_old and ε = cfg.epsilon
    k = ρ (e^u - u - 1)                        with u = log π_ref - log π and β = cfg.beta
    """
    ratio = (logps - old_logps).exp()
    clipped = ratio.clamp(1 - cfg.epsilon, 1 + cfg.epsilon)
    policy = -torch.minimum(ratio * A[:, None], clipped * A[:, None])
    u = ref_logps - logps
    kl = ratio * (u.exp() - u - 1)
    return (policy + cfg.beta * kl)[mask].mean()


def update(
    model: Transformer,
    reference: Transformer,
    optimizer: torch.optim.Optimizer,
    prompts: Ids,
    completions: Ids,
    A: Tensor,
    cfg: Config,
) -> None:
    """Take cfg.num_iterations optimizer steps on the loss of these completions. A is [N].

    π_old is the model as it comes in, and π_ref the reference. Clip each gradient to norm cfg.max_grad_norm.
    """
    with torch.no_grad():
        old_logps, _ = log_probs(model, prompts, completions)
        ref_logps, _ = log_probs(reference, prompts, completions)
    for _ in range(cfg.num_iterations):
        logps, mask = log_probs(model, prompts, completions)
        loss = grpo_loss(logps, old_logps, ref_logps, A, mask, cfg)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), cfg.max_grad_norm)
        optimizer.step()


def learn(model: Transformer, chat: Chat, rows: list[dict[str, Any]], cfg: Config) -> list[float]:
    """Sample, score, compare, update. Returns each batch's mean reward."""
    reference = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), cfg.learning_rate, weight_decay=0)
    how = Sampling(max_new_tokens=cfg.max_completion_length, stop_ids=chat.stop_ids)
    G = cfg.num_generations
    P = cfg.per_device_train_batch_size // G
    curve = []
    for batch in range(cfg.max_steps // cfg.num_iterations):
        step = batch * cfg.num_iterations
        attempts = list(product(range(batch * P, (batch + 1) * P), range(G)))  # G at each of the next P rows
        prompts = [chat.encode(rows[row]["prompt"]) for row, _ in attempts]
        answers = [rows[row]["answer"] for row, _ in attempts]
        seeds = [f"{cfg.seed} train {step} {row} {n} 0" for row, n in attempts]  # the ones that `train` uses
        completions = [completion.ids for completion in sample(model, prompts, seeds, how)]

        texts = [chat.decode(ids) for ids in completions]
        rewards = torch.tensor(list(map(reward, texts, answers)), dtype=torch.float64)
        A = advantages(rewards.view(P, G)).flatten()
        update(model, reference, optimizer, prompts, completions, A, cfg)

        curve.append(rewards.mean().item())
        print(f"step {step:2}  reward {curve[-1]:5.2f}  wanted {answers[0]:>2}, wrote {texts[0]!a}")
    return curve


# ---------------------------------------------------------------------------- the task


def reward(text: str, answer: str) -> float:
    is_right = answer in re.findall(r"\d+", text)
    return float(is_right) - len(text) / 100


def sums(count: int, least: int, most: int) -> list[tuple[int, int]]:
    rng = random.Random(0)
    return [(rng.randint(least, most), rng.randint(least, most)) for _ in range(count)]


def demonstration(rng: random.Random) -> tuple[str, str]:
    """The tiny model's pretraining: mostly it repeats the first number, and it adds needless dots."""
    row = rng.choice(TINY_ROWS)
    guess = row["answer"] if rng.random() < 0.3 else row["prompt"][0]
    return row["prompt"], guess + "." * rng.randrange(5)


def tiny_model() -> Loaded:
    return taught_model("0123456789+.", demonstration, steps=300, seed=0)


TINY_ROWS = [{"prompt": f"{a}+{b}=", "answer": str(a + b)} for a, b in sums(1000, least=1, most=5)]
tiny_cfg = Config(
    per_device_train_batch_size=128,
    max_completion_length=8,
    learning_rate=1e-3,
    max_steps=60,
    num_iterations=2,
    beta=0.04,
)

ROWS = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a, b in sums(24, least=10, most=49)
]
cfg = Config(per_device_train_batch_size=16, max_completion_length=16, learning_rate=1e-5, max_steps=12)


def main(name: str | None = None, dtype: str = "float32") -> None:
    if name is None:
        model, chat = tiny_model()
        learn(model, chat, TINY_ROWS, tiny_cfg)
    else:
        model, chat = load(name, dtype)
        learn(model, chat, ROWS, cfg)
    save(model, chat, "minimal-model")
    print("The model is in minimal-model.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Teach a model to answer sums, with GRPO.")
    parser.add_argument("name", nargs="?", help="a model's folder or hub name (default: a tiny model)")
    parser.add_argument("dtype", nargs="?", default="float32")
    with exit_status():
        main(**vars(parser.parse_args()))
