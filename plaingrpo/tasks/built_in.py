"""The built-in tasks: their rows, and the demonstrations for the warm-up of their tiny models."""

import io
import random
from dataclasses import replace
from itertools import combinations_with_replacement
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.messages import Messages
from plaingrpo.config import Config
from plaingrpo.data.data import Data
from plaingrpo.data.rows import Row
from plaingrpo.models.tiny import COLOURS, SECRETS, SHAPES

WARM_UP = {"shapes": (600, 0.3), "guess": (100, 0.0)}  # steps, and the share right
_HELD_OUT = {"addition": 100, "shapes": 300}  # rows
_PICTURES = 3300


def higher_or_lower(row: Row, conversation: Messages) -> str | None:
    """The environment of the guess task. The reward checks the last guess."""
    guess = conversation[-1]["content"]
    if guess == row["answer"]:
        return None
    return "higher" if guess < row["answer"] else "lower"


ENVIRONMENTS = {"higher_or_lower": higher_or_lower}


def rows(cfg: Config) -> tuple[list[Row], list[Row]] | None:
    """Training rows and held-out rows. They are the same for every seed."""
    task = cfg.task
    rng = random.Random(0)
    made: list[Row] = []
    if task == "guess":  # the prompt never shows the secret, so there is nothing to hold out
        made = [{"question": "Guess", "answer": secret} for secret in SECRETS]
        return made, made
    if task == "sort":
        grpo = cfg.program.module
        train, held_out = (
            [{"prompt": prompt, "answer": grpo.sort_answer(prompt)} for prompt in part.prompts]
            for part in grpo.sort_tasks()
        )
        return train, held_out
    if task == "addition":
        # Each pair occurs in one order only, so a held-out a + b is not trained on as b + a.
        for pair in combinations_with_replacement(range(10, 100), 2):
            a, b = rng.sample(pair, 2)
            made.append({"question": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)})
    elif task == "shapes":
        pictures = dict(_draw_shape(rng) for _ in range(_PICTURES))  # as keys, no picture can occur twice
        made = [{"question": "What is this?", "image": png, "answer": name} for png, name in pictures.items()]
    else:
        return None
    rng.shuffle(made)
    return made[_HELD_OUT[task] :], made[: _HELD_OUT[task]]


def _draw_shape(rng: random.Random) -> tuple[bytes, str]:
    """A PNG of 32 × 32 pixels, and its name."""
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise UserError("--task shapes needs Pillow: pip install pillow") from error
    colour = rng.choice(list(COLOURS))
    shape = rng.choice(SHAPES)
    radius = rng.randint(10, 13)
    x = rng.randint(14, 18)
    y = rng.randint(14, 18)
    fill = tuple(channel + rng.randint(-30, 30) for channel in COLOURS[colour])
    left = x - radius
    right = x + radius
    top = y - radius
    bottom = y + radius

    image = Image.new("RGB", (32, 32), "white")
    draw = ImageDraw.Draw(image)
    if shape == "circle":
        draw.ellipse((left, top, right, bottom), fill)
    elif shape == "triangle":
        draw.polygon([(x, top), (left, bottom), (right, bottom)], fill)
    elif shape == "square":
        draw.rectangle((left, top, right, bottom), fill)
    else:  # a cross
        draw.rectangle((left, y - 2, right, y + 2), fill)
        draw.rectangle((x - 2, top, x + 2, bottom), fill)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue(), f"{colour} {shape}"


def _wrong_reply(task: str | None, rng: random.Random) -> str:
    """What the warm-up mostly shows: one stock answer, or guesses that ignore hints."""
    if task == "guess":
        hints = [rng.choice(["higher", "lower"]) for _ in range(2)]
        return "".join(f"{rng.choice(SECRETS)}<eos>{hint}=" for hint in hints) + rng.choice(SECRETS)
    return "red circle"


def warm_up_of(cfg: Config) -> tuple[int, float]:
    """A tiny task's usual number of steps, and the share of its demonstrations that are right."""
    grpo = cfg.program.module
    return WARM_UP.get(str(cfg.task), (grpo.WARM_UP_STEPS, grpo.SHARE_RIGHT))


def demonstrations(cfg: Config, data: Data) -> list[list[dict[str, Any]]]:
    """The examples for each step of the warm-up, from the task's own training rows."""
    grpo = cfg.program.module
    usual_steps, share_right = warm_up_of(cfg)
    steps = usual_steps if cfg.sft_steps is None else cfg.sft_steps
    if cfg.task == "sort":
        task = replace(grpo.sort_tasks()[0], prompts=[row["prompt"] for row in data.rows])
        return list(grpo.sort_examples(task, steps, cfg.seed))
    rng = random.Random(cfg.seed)

    def example(row: int) -> dict[str, Any]:
        problem = data[row]
        reply = problem.answer if rng.random() < share_right else _wrong_reply(cfg.task, rng)
        prompt = list(problem.ids)
        ids = data.chat.tokenize(reply + "<eos>")
        made = {"input_ids": prompt + ids, "completion_mask": [0] * len(prompt) + [1] * len(ids)}
        return made | (data.pixels(row) if problem.pictures else {})

    batches = []
    for _ in range(steps):
        drawn = [rng.randrange(len(data)) for _ in range(grpo.WARM_UP_EXAMPLES)]
        batches.append([example(row) for row in drawn])
    return batches
