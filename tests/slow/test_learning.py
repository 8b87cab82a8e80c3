"""The slower built-in tasks learn, with their own recipes and the default seed."""

import random

from plaingrpo.config import Config
from plaingrpo.tasks import built_in

from helpers import run, write_rows


def test_guess_learns_to_use_the_hints():
    before, after = run({"task": "guess", "eval_steps": 1000}).series("eval_reward")
    assert before <= 3 / 7 < 0.7 <= after  # three guesses that ignore the hints find 3 secrets in 7 at best


def test_shapes_is_learned_from_the_pictures():
    done = run({"task": "shapes", "eval_steps": 1000})
    before, after = done.series("eval_reward")
    assert before <= 0.5 and after >= 0.9

    held = [line for line in done.rollouts if line["mode"] == "eval" and line["step"] == 0]
    pictures = [str(done.path / line["images"][0]) for line in held]
    random.Random(0).shuffle(pictures)
    rows = [
        row | {"image": picture}
        for row, picture in zip(built_in.task_of(Config(task="shapes")).rows()[1], pictures, strict=True)
    ]
    options = {"model": done.path / "final", "eval_file": write_rows("shuffled.jsonl", rows), "max_steps": 0}
    [shuffled] = run(
        options, reward=["exact"], max_completion_length=4, per_device_eval_batch_size=512
    ).series("eval_reward")
    print(f"with shuffled pictures: {shuffled:.3f}")
    assert abs(shuffled - 1 / 12) < 0.05  # three standard errors of 300 rows
