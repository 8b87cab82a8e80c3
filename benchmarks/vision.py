"""A short real run: SmolVLM-256M learns to name a picture's colour and shape. `make bench-vision`."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.sides import peak_gigabytes
from plaingrpo.grpo import Config, train
from plaingrpo.tasks import built_in

QUESTION = "Name the colour and the shape."


def names_both(completions: list[list[dict[str, str]]], answer: list[str]) -> list[float]:
    """Half a point for each of the two words."""
    replies = (completion[-1]["content"].lower() for completion in completions)
    return [
        sum(word in reply for word in gold.split()) / 2 for reply, gold in zip(replies, answer, strict=True)
    ]


def main() -> None:
    started = time.perf_counter()
    rows = built_in.task_of(Config(task="shapes")).rows()
    assert rows is not None
    with tempfile.TemporaryDirectory() as folder:
        for name, part in (("train", rows[0][:20]), ("eval", rows[1][:12])):
            with Path(folder, f"{name}.jsonl").open("w", encoding="utf-8") as file:
                for n, row in enumerate(part):
                    image = f"{name}{n}.png"
                    Path(folder, image).write_bytes(row["image"])
                    print(json.dumps(row | {"question": QUESTION, "image": image}), file=file)
        cfg = Config(
            model="HuggingFaceTB/SmolVLM-256M-Instruct",
            train_file=f"{folder}/train.jsonl",
            eval_file=f"{folder}/eval.jsonl",
            output_dir=f"{folder}/run",
            per_device_train_batch_size=16,
            per_device_eval_batch_size=32,
            max_completion_length=8,
            max_steps=10,
            learning_rate=8e-6,
            logging_steps=2,
            eval_greedy=True,
        )
        for _record in train(cfg, reward=names_both):
            pass
    print(f"{time.perf_counter() - started:.0f} s in all, and {peak_gigabytes():.1f} GB at the peak")


if __name__ == "__main__":
    main()
