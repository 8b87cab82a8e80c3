"""Teach SmolLM2-135M-Instruct to use a calculator: a few demonstrations, then GRPO with the tool.

The demonstrations show how a call is written, but most of them give the sum without one, which the
model cannot do. So they leave the reward something to teach: to call.

Run `python examples/calculator.py [SEED]`.
"""

import argparse
import json
import math
import random
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from plaingrpo.grpo import Config, evaluate, train

# How many sums each file has.
DEMONSTRATIONS = 96
TRAINING_ROWS = 96
HELD_OUT_ROWS = 200


def add(expression: str) -> int:
    """Adds whole numbers.

    Args:
        expression: A sum, such as 12 + 345.
    """
    if not re.fullmatch(r" *\d{1,30}( *\+ *\d{1,30})* *", expression):  # the text is never run as code
        raise ValueError("give whole numbers joined by +")
    return sum(map(int, expression.split("+")))


def row(a: int, b: int) -> dict[str, Any]:
    return {"question": f"What is {a} + {b}?", "answer": str(a + b)}


def demonstration(a: int, b: int, uses_tool: bool) -> dict[str, Any]:
    messages: list[dict[str, Any]] = [{"role": "user", "content": f"What is {a} + {b}?"}]
    if uses_tool:
        call = {"name": "add", "arguments": {"expression": f"{a} + {b}"}}
        messages.append({"role": "assistant", "tool_calls": [{"type": "function", "function": call}]})
        messages.append({"role": "tool", "content": str(a + b)})
    messages.append({"role": "assistant", "content": str(a + b)})
    return {"messages": messages}


def write_lines(file: Path, lines: list[dict[str, Any]]) -> None:
    file.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")


def write_data(seed: int, folder: Path) -> None:
    count = DEMONSTRATIONS + TRAINING_ROWS + HELD_OUT_ROWS
    numbers = random.Random(seed).sample(range(10_000, 100_000), 2 * count)  # no number is in two sums
    pairs = list(zip(numbers[::2], numbers[1::2], strict=True))

    shown = []
    for n, (a, b) in enumerate(pairs[:DEMONSTRATIONS]):
        shown.append(demonstration(a, b, uses_tool=n % 3 == 0))
    rows = [row(a, b) for a, b in pairs[DEMONSTRATIONS:]]
    write_lines(folder / "demonstrations.jsonl", shown)
    write_lines(folder / "train.jsonl", rows[:TRAINING_ROWS])
    write_lines(folder / "eval.jsonl", rows[TRAINING_ROWS:])


def print_result(stage: str, record: dict[str, Any]) -> None:
    right = record["eval_reward"]
    standard_error = math.sqrt(right * (1 - right) / HELD_OUT_ROWS)  # binomial: each row is sampled once
    calls = record["eval_tools/call_frequency"]
    print(f"{stage:<25}{right:.3f} ± {standard_error:.3f}   {calls:.2f}")


def main(seed: int, folder: Path) -> None:
    write_data(seed, folder)
    cfg = Config(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        chat_template_path=str(Path(__file__).with_suffix(".jinja")),
        tools=[f"{__file__}:add"],
        train_file=str(folder / "train.jsonl"),
        eval_file=str(folder / "eval.jsonl"),
        max_completion_length=48,
        max_turns=2,
        num_generations_eval=1,
        per_device_eval_batch_size=50,
        run_name="calculator",
        seed=seed,
    )
    before = evaluate(cfg)
    cfg = replace(cfg, sft_file=str(folder / "demonstrations.jsonl"), sft_steps=24, sft_learning_rate=2e-4)
    cfg = replace(cfg, max_steps=8, gradient_accumulation_steps=4, learning_rate=1e-5, logging_steps=1)
    warmed_up, trained = [record for record in train(cfg) if record["mode"] == "eval"]

    print(f"\nOn {HELD_OUT_ROWS} held-out sums     accuracy        calls for each sum")
    print_result("before", before)
    print_result("after demonstrations", warmed_up)
    print_result("after GRPO", trained)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", nargs="?", type=int, default=1, help="default: 1")
    flags = parser.parse_args()
    Path("runs").mkdir(exist_ok=True)
    data_folder = tempfile.mkdtemp(prefix="calculator-data-", dir="runs")  # it stays, since --resume needs it
    main(flags.seed, Path(data_folder))
