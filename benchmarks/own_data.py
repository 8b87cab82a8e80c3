"""Does examples/own-data.yaml learn? On three small data sets that this file makes.

python -m benchmarks.own_data shop       # the one on which the recipe was chosen
python -m benchmarks.own_data counts     # numbers as answers
python -m benchmarks.own_data stories    # words as answers
python -m benchmarks.own_data chance     # how often a run that cannot learn is called better or worse

Further arguments are flags of the runs.
"""

import csv
import io
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.learning import run
from plaingrpo import Values
from plaingrpo.grpo import Config, train
from plaingrpo.run_folder.outcome import Outcome

RECIPE = "examples/own-data.yaml"
ROWS = 400
SEEDS = (2, 3, 4)  # seed 1 chose the recipe
RUNS_OF_CHANCE = 200
NAMES = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Farid", "Grace", "Hugo", "Ivy", "Jon", "Kim", "Leo"]
THINGS = ["apples", "pens", "stamps", "shells", "books", "coins", "cards", "eggs"]
PETS = ["dog", "cat", "rabbit", "horse", "parrot", "turtle"]
COLORS = ["red", "blue", "green", "yellow", "black", "white"]
CITIES = ["Paris", "Tokyo", "Cairo", "Lima", "Rome", "Oslo", "Delhi", "Madrid"]

Row = tuple[str, object]  # a question and its answer


def shop(rng: random.Random) -> Row:
    """A word problem of one step."""
    name = rng.choice(NAMES)
    things = rng.choice(THINGS)
    a = rng.randint(10, 30)
    b = rng.randint(2, 9)
    boxes = rng.randint(2, 6)
    rows = [
        (f"{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?", a + b),
        (f"{name} has {a} {things} and gives away {b}. How many {things} are left?", a - b),
        (f"A box holds {b} {things}. How many {things} are in {boxes} boxes?", b * boxes),
    ]
    return rng.choice(rows)


def counts(rng: random.Random) -> Row:
    """A question about numbers themselves."""
    a, b, c = rng.sample(range(10, 100), 3)
    gap = rng.choice([1, 2, 5, 10])
    rows = [
        (f"Which is the largest of {a}, {b} and {c}?", max(a, b, c)),
        (f"What comes next: {a}, {a + gap}, {a + 2 * gap}?", a + 3 * gap),
        (f"What is twice {a}?", 2 * a),
    ]
    return rng.choice(rows)


def stories(rng: random.Random) -> Row:
    """Two facts, and a question about one of them."""
    names = rng.sample(NAMES, 2)
    asked = rng.randrange(2)
    kinds = [
        (PETS, "{} has a {}.", "What pet does {} have?"),
        (COLORS, "{} wears a {} hat.", "What color is {}'s hat?"),
        (CITIES, "{} lives in {}.", "Where does {} live?"),
    ]
    words, fact, question = rng.choice(kinds)
    chosen = rng.sample(words, 2)
    facts = " ".join(map(fact.format, names, chosen))
    return f"{facts} {question.format(names[asked])}", chosen[asked]


def write(make: Callable[[random.Random], Row], path: Path) -> None:
    """A CSV file in which no question stands twice."""
    rng = random.Random(0)
    rows: dict[str, object] = {}
    while len(rows) < ROWS:
        question, answer = make(rng)
        rows[question] = answer
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("question", "answer"), *rows.items()])


def learn(make: Callable[[random.Random], Row], flags: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data.csv")
        write(make, data)
        for seed in SEEDS:
            folder = Path(scratch, str(seed))
            _, seconds = run(f"--config {RECIPE} --train_file {data} --seed {seed} {flags}", folder)
            print(f"Seed {seed}, {seconds:.0f} s", *Outcome(folder).lines, sep="\n  ", flush=True)


def chance() -> None:
    """At a learning rate of 0, on the tiny model of `sort` as its warm-up leaves it."""
    words: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        run("--task sort --max_steps 0", Path(scratch, "start"))
        for seed in range(RUNS_OF_CHANCE):
            folder = Path(scratch, str(seed))
            start: Values = {"task": "sort", "model": f"{scratch}/start/final", "sft_steps": 0}
            config = Config(
                **start, learning_rate=0.0, max_steps=1, seed=seed, disable_tqdm=True, output_dir=str(folder)
            )
            with redirect_stdout(io.StringIO()):
                list(train(config))
            [line] = [line for line in Outcome(folder).lines if line.startswith("Verdict")]
            words[line.partition(".")[0]] += 1
    print(dict(words))


if __name__ == "__main__":
    if sys.argv[1] == "chance":
        chance()
    else:
        learn({"shop": shop, "counts": counts, "stories": stories}[sys.argv[1]], " ".join(sys.argv[2:]))
