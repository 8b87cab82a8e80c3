"""Held-out accuracy over several seeds: of the sort task, or of the addition task."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plaingrpo.config import Config
from plaingrpo.run_folder.log_files import Rollouts
from plaingrpo.tasks.built_in import task_of

SEEDS = range(5)
FRESH = 400  # sums


def run(flags: str, folder: Path | None = None) -> tuple[list[dict[str, float]], float]:
    """A run's evaluation records, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = folder or Path(scratch)
        command = [sys.executable, "grpo.py", "--output_dir", str(folder), *flags.split()]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env={"OMP_NUM_THREADS": "2", **os.environ})
        seconds = time.perf_counter() - started
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text("utf-8").splitlines())
        return [record for record in records if record["mode"] == "eval"], seconds


def seeds() -> None:
    print("seed  sampled         greedy          seconds")
    for seed in SEEDS:
        records, seconds = run(f"--seed {seed}")
        moves = [
            f"{records[0][name]:.3f} -> {records[-1][name]:.3f}"
            for name in ("eval_reward", "eval_greedy_reward")
        ]
        print(f"{seed:4}  {'  '.join(moves)}  {seconds:7.0f}", flush=True)


def addition() -> None:
    """On sums that leave the training rows. The task's own 100 held-out sums chose its recipe."""
    made = task_of(Config(task="addition")).rows()
    assert made is not None
    with tempfile.TemporaryDirectory() as name:
        for file, part in {"fresh": made[0][:FRESH], "train": made[0][FRESH:]}.items():
            Path(name, f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part), "utf-8")
        print("seed  sampled, with the standard error over sums    greedy")
        for seed in (1, 2, 3):
            folder = Path(name, str(seed))
            files = f"--train_file {name}/train.jsonl --eval_file {name}/fresh.jsonl"
            records, seconds = run(f"--task addition {files} --seed {seed}", folder)
            logged = Rollouts(folder, "eval")
            sampled = []
            greedy = []
            for record in records:
                means = [statistics.mean(group["rewards"]) for group in logged.groups(int(record["step"]))]
                sampled.append(f"{statistics.mean(means):.3f} ± {statistics.stdev(means) / FRESH**0.5:.3f}")
                p = record["eval_greedy_reward"]
                greedy.append(f"{p:.3f} ± {(p * (1 - p) / FRESH) ** 0.5:.3f}")
            print(f"{seed:4}  {' -> '.join(sampled)}    {' -> '.join(greedy)}    {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    {"seeds": seeds, "addition": addition}[sys.argv[1]]()
