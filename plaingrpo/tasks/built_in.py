"""The built-in tasks. Each class holds all of one: its recipe, its rows, and what its tiny model needs.

The options read the recipes from here, so this file needs no torch.
"""

import io
import random
from dataclasses import fields, replace
from itertools import combinations_with_replacement
from typing import Any

from plaingrpo import Json, UserError, Values
from plaingrpo.program import Program

_Split = tuple[list[Json], list[Json]]  # training rows and held-out rows

_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCORED_EXACTLY = {"reward": ["exact"], "per_device_eval_batch_size": 1024, "eval_greedy": True}
_TINY = {
    **_SCORED_EXACTLY,
    "per_device_train_batch_size": 256,
    "sampler_batch_size": 1024,
    "num_generations_eval": 4,
    "eval_steps": 50,
}


class BuiltIn:
    """A task that --task can name. `program` is grpo.py, or the user's copy of it."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def recipe(self) -> Values:
        """The options that it sets."""
        return {}

    def rows(self) -> _Split | None:
        """They are the same for every seed. There are none if the recipe names files."""
        return None


class Tiny(BuiltIn):
    """A task for the tiny model of grpo.py, which a warm-up prepares."""

    has_vision = False

    def tokenizer(self) -> Any:
        raise NotImplementedError

    def warm_up(self) -> tuple[int, float]:
        """The usual number of steps, and the share of the examples that are right."""
        raise NotImplementedError

    def wrong_reply(self, rng: random.Random) -> str:
        raise NotImplementedError

    def examples(self, data: Any, steps: int, seed: int) -> list[list[Json]]:
        """The examples for each step of the warm-up, from the Data of the task's own training rows."""
        rng = random.Random(seed)
        _, share_right = self.warm_up()

        def example(row: int) -> Json:
            problem = data[row]
            reply = problem.answer if rng.random() < share_right else self.wrong_reply(rng)
            prompt = list(problem.ids)
            ids = data.chat.tokenize(reply + "<eos>")
            made = {"input_ids": prompt + ids, "completion_mask": [0] * len(prompt) + [1] * len(ids)}
            return made | (data.pixels(row) if problem.pictures else {})

        batches = []
        for _ in range(steps):
            drawn = [rng.randrange(len(data)) for _ in range(self.program.module.WARM_UP_EXAMPLES)]
            batches.append([example(row) for row in drawn])
        return batches


# ---------------------------------------------------------------------------- sort


class Sort(Tiny):
    """Sort four digits. The program defines this task, and here it is only adapted."""

    def recipe(self) -> Values:
        sort = self.program.head.SORT
        values = vars(sort)
        chosen = {x.name: values[x.name] for x in fields(sort) if values[x.name] != x.default}
        # Without skipping, its micro-batches are those of `python grpo.py`, and so is every last bit.
        return chosen | _SCORED_EXACTLY | {"skip_tied_groups": False}

    def rows(self) -> _Split:
        grpo = self.program.module
        train, held_out = (
            [{"prompt": prompt, "answer": grpo.sort_answer(prompt)} for prompt in part.prompts]
            for part in grpo.sort_tasks()
        )
        return train, held_out

    def tokenizer(self) -> Any:
        return self.program.module.sort_tasks()[0].tokenizer

    def warm_up(self) -> tuple[int, float]:
        return self.program.module.WARM_UP_STEPS, self.program.module.SHARE_RIGHT

    def examples(self, data: Any, steps: int, seed: int) -> list[list[Json]]:
        grpo = self.program.module
        task = replace(grpo.sort_tasks()[0], prompts=[row["prompt"] for row in data.rows])
        return grpo.sort_examples(task, steps, seed)


# ---------------------------------------------------------------------------- shapes

_COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (50, 80, 220)}
_SHAPES = ("circle", "square", "triangle", "cross")
_PICTURES = 3300


class Shapes(Tiny):
    """Name the colour and the shape in a picture."""

    has_vision = True

    def recipe(self) -> Values:
        return {
            **_TINY,
            "max_completion_length": 4,
            "max_steps": 150,
            "learning_rate": 3e-4,
            "train_vision_tower": True,
        }

    def rows(self) -> _Split:
        rng = random.Random(0)
        pictures = dict(_draw_shape(rng) for _ in range(_PICTURES))  # as keys, no picture can occur twice
        rows = [{"question": "What is this?", "image": png, "answer": name} for png, name in pictures.items()]
        return _split(rows, rng, held_out=300)

    def tokenizer(self) -> Any:
        words = ["=", *_COLOURS, *(f" {shape}" for shape in _SHAPES), "What is this?"]
        special = ["<eos>", "<image>", "<fake_token_around_image>", "<global-img>"]
        return self.program.module.word_tokenizer(words, special)

    def warm_up(self) -> tuple[int, float]:
        return 600, 0.3

    def wrong_reply(self, rng: random.Random) -> str:
        return "red circle"


def _draw_shape(rng: random.Random) -> tuple[bytes, str]:
    """A PNG of 32 × 32 pixels, and its name."""
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise UserError("--task shapes needs Pillow: pip install pillow") from error
    colour = rng.choice(list(_COLOURS))
    shape = rng.choice(_SHAPES)
    radius = rng.randint(10, 13)
    x = rng.randint(14, 18)
    y = rng.randint(14, 18)
    fill = tuple(channel + rng.randint(-30, 30) for channel in _COLOURS[colour])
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


# ---------------------------------------------------------------------------- guess

_SECRETS = "1234567"  # three guesses always suffice, but only for a binary search


class Guess(Tiny):
    """Find a secret number in three turns, from hints."""

    def recipe(self) -> Values:
        return {
            **_TINY,
            "env": "higher_or_lower",
            "max_turns": 3,
            "max_completion_length": 2,
            "num_generations": 16,
            "per_device_train_batch_size": 112,
            "num_generations_eval": 64,
            "max_steps": 300,
            "learning_rate": 5e-4,
        }

    def rows(self) -> _Split:
        rows = [{"question": "Guess", "answer": secret} for secret in _SECRETS]
        return rows, rows  # the prompt never shows the secret, so there is nothing to hold out

    def tokenizer(self) -> Any:
        return self.program.module.word_tokenizer(["=", *_SECRETS, "Guess", "higher", "lower"], ["<eos>"])

    def warm_up(self) -> tuple[int, float]:
        return 100, 0.0

    def wrong_reply(self, rng: random.Random) -> str:
        """A whole episode of guesses that ignore the hints."""
        hints = [rng.choice(["higher", "lower"]) for _ in range(2)]
        return "".join(f"{rng.choice(_SECRETS)}<eos>{hint}=" for hint in hints) + rng.choice(_SECRETS)


def higher_or_lower(row: Json, conversation: list[Json]) -> str | None:
    """Its environment. The reward checks the last guess."""
    guess = conversation[-1]["content"]
    if guess == row["answer"]:
        return None
    return "higher" if guess < row["answer"] else "lower"


# ---------------------------------------------------------------------------- for a pretrained model


class Addition(BuiltIn):
    """Add two numbers of two digits."""

    def recipe(self) -> Values:
        return {
            "model": _SMOLLM,
            "system_prompt": "",
            "reward": ["numeric_and_finished"],
            "max_completion_length": 16,
            "num_generations": 4,
            "per_device_train_batch_size": 32,
            "max_steps": 44,
            "learning_rate": 8e-6,
            "logging_steps": 4,
            "num_generations_eval": 2,
            "per_device_eval_batch_size": 64,
            "eval_greedy": True,
        }

    def rows(self) -> _Split:
        rng = random.Random(0)
        rows = []
        # Each pair occurs in one order only, so a held-out a + b is not trained on as b + a.
        for pair in combinations_with_replacement(range(10, 100), 2):
            a, b = rng.sample(pair, 2)
            rows.append({"question": f"What is {a} + {b}? Reply with the number only.", "answer": str(a + b)})
        return _split(rows, rng, held_out=100)


class Gsm8k(BuiltIn):
    """Word problems from the hub (Cobbe et al. 2021)."""

    def recipe(self) -> Values:
        return {
            "model": _SMOLLM,
            "train_file": "hf://datasets/openai/gsm8k/main/train-00000-of-00001.parquet",
            "eval_file": "hf://datasets/openai/gsm8k/main/test-00000-of-00001.parquet",
            "reward": ["numeric"],
            "max_completion_length": 256,
            "gradient_accumulation_steps": 4,
            "max_steps": 200,
            "num_generations_eval": 1,
            "per_device_eval_batch_size": 64,
        }


# ---------------------------------------------------------------------------- all of them

_TASKS = {"sort": Sort, "shapes": Shapes, "guess": Guess, "addition": Addition, "gsm8k": Gsm8k}
ENVIRONMENTS = {"higher_or_lower": higher_or_lower}


def _split(rows: list[Any], rng: random.Random, held_out: int) -> _Split:
    rng.shuffle(rows)
    return rows[held_out:], rows[:held_out]


def task_of(cfg: Any) -> Any:
    """The task that a Config names. Without one, it has no recipe and no rows."""
    return _TASKS.get(cfg.task, BuiltIn)(cfg.program)


def recipes_of(program: Program) -> dict[str, Values]:
    return {name: kind(program).recipe() for name, kind in _TASKS.items()}
