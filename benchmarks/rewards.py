"""Error rates of the rewards `answer` and `math`: `python -m benchmarks.rewards [MATH_JSON GSM8K_JSONL]`.

It scores the model-labelled replies in replies.jsonl, and then the reference solutions in the two files. The
first lists MATH-500's rows with `solution` and `answer`, and the second GSM8K's with `answer`.
"""

import json
import random
import sys
from collections.abc import Callable
from itertools import permutations, product
from pathlib import Path
from typing import NamedTuple

from plaingrpo import rewards

MOST_FOR_MATH = 5000  # pairs of one trial; `math` is slow, so it gets a sample
SHOWN = 60  # characters at the end of a misjudged text


class Trial(NamedTuple):
    name: str
    pairs: list[tuple[str, str]]  # each is a reply and a gold
    are_right: bool
    finish_reason: str = "stop"


def real_trials() -> list[Trial]:
    lines = Path(__file__).with_name("replies.jsonl").read_bytes().splitlines()
    rows = [json.loads(line) for line in lines]
    trials = []
    for kind in product(["tuning", "test"], ["stop", "length"], [True, False]):
        half, reason, are_right = kind
        chosen = [row for row in rows if (row["half"], row["finish_reason"], row["is_right"]) == kind]
        name = f"SmolLM2, {half} half: {'right' if are_right else 'wrong'} replies that end by {reason}"
        trials.append(Trial(name, [(row["reply"], row["gold"]) for row in chosen], are_right, reason))
    return trials


def math_trials(file: Path) -> list[Trial]:
    rows = json.loads(file.read_bytes())
    solved = [(row["solution"], row["answer"]) for row in rows]
    reverse = [(row["answer"], row["solution"]) for row in rows]
    same = [(row["answer"], row["answer"]) for row in rows]
    distinct = sorted({row["answer"] for row in rows})
    different = [(f"\\boxed{{{reply}}}", gold) for reply, gold in permutations(distinct, 2)]
    return [
        Trial("MATH-500: a solution against its answer", solved, are_right=True),
        Trial("MATH-500: an answer against its solution", reverse, are_right=True),
        Trial("MATH-500: an answer against itself", same, are_right=True),
        Trial("MATH-500: answers that are written differently", different, are_right=False),
    ]


def gsm8k_trials(file: Path, rng: random.Random) -> list[Trial]:
    same = []
    bare = []
    wrong = []
    for line in file.read_text("utf-8").splitlines():
        solution = json.loads(line)["answer"]
        prose, _, number = solution.rpartition("\n#### ")
        wrong_number = int(number.replace(",", "")) + rng.choice([-1, 1, 10])
        same.append((solution, solution))
        bare.append((f"{prose}\nA: {number}", number))
        wrong.append((f"{prose}\nA: {wrong_number}", solution))
    return [
        Trial("GSM8K: a solution against itself", same, are_right=True),
        Trial("GSM8K: ending in a bare number", bare, are_right=True),
        Trial("GSM8K: ending in a wrong number", wrong, are_right=False),
    ]


def print_errors(reward: Callable[..., list[float | None]], trial: Trial) -> None:
    replies, golds = zip(*trial.pairs, strict=True)
    scores = reward(replies, golds, finish_reasons=[trial.finish_reason] * len(replies))
    errors = [pair for pair, score in zip(trial.pairs, scores, strict=True) if score != trial.are_right]
    verdict = "refused" if trial.are_right else "paid"
    print(f"{trial.name}, {reward.__name__}: {len(errors)} of {len(trial.pairs):,} {verdict}")
    for reply, gold in errors:
        print(f"    {reply[-SHOWN:]!r} against {gold[-SHOWN:]!r}")


def main(math_file: str = "", gsm8k_file: str = "") -> None:
    rng = random.Random(0)
    trials = real_trials()
    if math_file:
        trials += math_trials(Path(math_file)) + gsm8k_trials(Path(gsm8k_file), rng)
    for trial in trials:
        print_errors(rewards.answer, trial)
        if len(trial.pairs) > MOST_FOR_MATH:
            trial = trial._replace(pairs=rng.sample(trial.pairs, MOST_FOR_MATH))
        print_errors(rewards.math, trial)


if __name__ == "__main__":
    main(*sys.argv[1:])
