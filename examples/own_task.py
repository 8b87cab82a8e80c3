"""A task of your own: teach a tiny model to write a word backwards. docs/own-task.md says what to change."""

import random
from itertools import product

from plaingrpo.command import exit_status
from plaingrpo.grpo import Config, train
from plaingrpo.lab import taught_model
from plaingrpo.models import load, save

LETTERS = "abcdef"
WORDS = ["".join(letters) for letters in product(LETTERS, repeat=4)]
random.Random(0).shuffle(WORDS)
ROWS = [{"prompt": f"{word}=", "answer": word[::-1]} for word in WORDS]
HELD_OUT = ROWS[:100]
TRAIN = ROWS[100:]


def reward(completions: list[str], answer: list[str]) -> list[float]:
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


def demonstration(rng: random.Random) -> tuple[str, str]:
    """Half of the replies only repeat the word, so that GRPO has something left to teach."""
    row = rng.choice(TRAIN)
    reply = row["answer"] if rng.random() < 0.5 else row["prompt"].removesuffix("=")
    return row["prompt"], reply


def main() -> None:
    start = taught_model(LETTERS, demonstration, steps=200, seed=0, hidden_size=48, num_hidden_layers=2)
    cfg = Config(
        max_steps=40,
        learning_rate=5e-4,
        max_completion_length=6,
        per_device_train_batch_size=128,
        per_device_eval_batch_size=1024,
    )
    list(train(cfg, model=start, train_dataset=TRAIN, eval_dataset=HELD_OUT, reward=reward))

    save(start.model, start.chat, "runs/backwards-model")  # `train` has changed it in place
    model, _ = load("runs/backwards-model")
    print(f"runs/backwards-model has {sum(weights.numel() for weights in model.parameters()):,} weights.")


if __name__ == "__main__":
    with exit_status():
        main()
