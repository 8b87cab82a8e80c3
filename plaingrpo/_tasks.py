"""The built-in tasks: their rows, and for the offline ones a tiny model with a short supervised warm-up.

From random weights a model almost never earns a reward, every group ties, and GRPO has nothing to work
with. So the warm-up teaches the format from demonstrations that are mostly wrong. GRPO does the rest.
"""

import io
import json
import random
import re
import time
from typing import TYPE_CHECKING, Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from plaingrpo import UserError
from plaingrpo._chat import Messages
from plaingrpo._files import Row
from plaingrpo._pretrained import Source
from plaingrpo.collate import collate, next_token_targets

if TYPE_CHECKING:
    from plaingrpo._data import Data
    from plaingrpo._run import Run

_COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (50, 80, 220)}
_SHAPES = ("circle", "square", "triangle", "cross")
_SECRETS = "1234567"  # three guesses always suffice, but only for a binary search
_WORDS = {
    "sort": [*"0123456789"],
    "guess": [*_SECRETS, "Guess", "higher", "lower"],
    "shapes": [*_COLOURS, *(f" {shape}" for shape in _SHAPES), "What is this?"],
}
_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}"
)
WARM_UP = {
    "sort": (250, 0.3),
    "shapes": (600, 0.3),
    "guess": (100, 0.0),
}  # steps, and the share that is right


def higher_or_lower(row: Row, conversation: Messages) -> str | None:
    """The environment of the guess task. The reward checks the last guess."""
    guess = conversation[-1]["content"]
    return None if guess == row["answer"] else "higher" if guess < row["answer"] else "lower"


ENVIRONMENTS = {"higher_or_lower": higher_or_lower}


def rows(task: str | None) -> tuple[list[Row], list[Row]] | None:
    """Training rows and held-out rows. They are the same for every seed."""
    rng = random.Random(0)
    made: list[Row]
    if task == "sort":
        numbers = [f"{n:04}" for n in range(10_000)]
        made, held = [{"prompt": f"{n}=", "answer": "".join(sorted(n))} for n in numbers], 500
    elif task == "addition":
        pairs = [
            (a, b) for a in range(10, 100) for b in range(a, 100)
        ]  # one order each, so b + a cannot leak
        question = "What is {} + {}? Reply with the number only."
        made, held = (
            [{"question": question.format(*rng.sample(p, 2)), "answer": str(sum(p))} for p in pairs],
            100,
        )
    elif task == "shapes":
        pictures = dict(_draw_shape(rng) for _ in range(3300))  # as keys, no picture can occur twice
        made = [{"question": "What is this?", "image": png, "answer": name} for png, name in pictures.items()]
        held = 300
    elif task == "guess":  # the prompt never shows the secret, so there is nothing to hold out
        made = [{"question": "Guess", "answer": secret} for secret in _SECRETS]
        return made, made
    else:
        return None
    rng.shuffle(made)
    return made[held:], made[:held]


def _draw_shape(rng: random.Random) -> tuple[bytes, str]:
    try:
        from PIL import Image, ImageDraw
    except ImportError as error:
        raise UserError("--task shapes needs Pillow: pip install pillow") from error
    colour, shape = rng.choice(list(_COLOURS)), rng.choice(_SHAPES)
    r, x, y = rng.randint(10, 13), rng.randint(14, 18), rng.randint(14, 18)
    image = Image.new("RGB", (32, 32), "white")
    draw, fill = ImageDraw.Draw(image), tuple(c + rng.randint(-30, 30) for c in _COLOURS[colour])
    if shape == "circle":
        draw.ellipse((x - r, y - r, x + r, y + r), fill)
    elif shape == "triangle":
        draw.polygon([(x, y - r), (x - r, y + r), (x + r, y + r)], fill)
    else:
        for w, h in [(r, r)] if shape == "square" else [(r, 2), (2, r)]:
            draw.rectangle((x - w, y - h, x + w, y + h), fill)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue(), f"{colour} {shape}"


def tiny_model(task: str | None) -> Source | None:
    """The files of a two-layer model whose tokens are the task's words."""
    if task not in _WORDS:
        return None
    special = ["<eos>"] + (
        ["<image>", "<fake_token_around_image>", "<global-img>"] if task == "shapes" else []
    )
    words = ["=", *_WORDS[task]]
    vocabulary = {word: n for n, word in enumerate([*special, "<unk>", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, words))), "isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(special)
    size = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    common = {"initializer_range": 0.05, "eos_token_id": 0, "bos_token_id": None, "pad_token_id": None}
    config: dict[str, Any] = {"model_type": "llama", "vocab_size": len(vocabulary)} | size | common
    files: dict[str, Any] = {
        "config.json": config | {"architectures": ["LlamaForCausalLM"]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<eos>",
            "pad_token": "<eos>",
        },
    }
    if task == "shapes":
        tower = size | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
        files["config.json"] = common | {
            "model_type": "idefics3",
            "text_config": config,
            "vision_config": tower,
        }
        files["config.json"] |= {"image_token_id": 1, "scale_factor": 4}
        files["processor_config.json"] = {"processor_class": "Idefics3Processor", "image_seq_len": 1}
        files["preprocessor_config.json"] = {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 32},
        }
    encoded = {name: json.dumps(content).encode() for name, content in files.items()}
    encoded |= {"tokenizer.json": tokenizer.to_str().encode(), "chat_template.jinja": _TEMPLATE.encode()}
    return Source(f"the {task} task's model", encoded)


def _wrong_reply(task: str, row: Row, rng: random.Random) -> str:
    """What the warm-up mostly shows: the digits unsorted, one stock answer, or guesses that ignore hints."""
    if task == "guess":
        hints = [rng.choice(["higher", "lower"]) for _ in range(2)]
        return "".join(f"{rng.choice(_SECRETS)}<eos>{hint}=" for hint in hints) + rng.choice(_SECRETS)
    return str(row["prompt"][:4]) if task == "sort" else "red circle"


def warm_up(run: "Run", data: "Data") -> float:
    """Supervised steps on the task's own training rows. Returns the seconds that they took."""
    started, task, model = time.perf_counter(), str(run.cfg.task), run.model
    rng, (steps, right) = random.Random(run.cfg.seed), WARM_UP[task]
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that the weights do not depend on the thread count, which torchrun changes
    try:
        with torch.enable_grad(), run.progress_bar("warm-up", steps, "step") as bar:
            for step in range(steps):
                chosen, examples = [rng.randrange(len(data)) for _ in range(64)], []
                for row in chosen:
                    reply = (
                        data.answers[row] if rng.random() < right else _wrong_reply(task, data.rows[row], rng)
                    )
                    prompt, ids = list(data.ids[row]), run.chat.tokenizer.encode(reply + "<eos>").ids
                    examples.append(
                        {"input_ids": prompt + ids, "completion_mask": [0] * len(prompt) + [1] * len(ids)}
                    )
                batch = {name: x.to(model.device) for name, x in collate(examples, padding_free=True).items()}
                targets = next_token_targets(batch)
                hidden = model(batch["input_ids"], batch["position_ids"], **data.images(chosen))
                logps, _ = model.logps(hidden[targets >= 0], targets[targets >= 0])
                torch.autograd.backward(-logps.mean())
                optimizer.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 20, 4 * (1 - step / steps))
                optimizer.step()
                optimizer.zero_grad()
                bar.update()
    finally:
        torch.set_num_threads(threads)
    return time.perf_counter() - started
