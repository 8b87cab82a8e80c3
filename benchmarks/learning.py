"""Held-out accuracy on the sort task over five seeds: of its recipe, or of each loss variant."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEEDS = range(5)
# Two passes over each batch, or the ratio would always be 1 and the variants could differ only in weights.
_SHARED = "--num_iterations 2 --max_steps 100 --eval_steps 50 --eval_greedy false"
VARIANTS = {
    "dapo": "--loss_type dapo",
    "grpo": "--loss_type grpo",
    "bnpo": "--loss_type bnpo --per_device_train_batch_size 64 --gradient_accumulation_steps 4",
    "dr_grpo": "--loss_type dr_grpo --scale_rewards none",
    "cispo": "--loss_type cispo",
    "GSPO": "--loss_type grpo --importance_sampling_level sequence",
}


def run(flags: str, threads: int) -> tuple[list[dict[str, float]], float]:
    """A run's evaluation records, and the seconds that the whole command took."""
    with tempfile.TemporaryDirectory() as folder:
        command, started = (
            [sys.executable, "grpo.py", "--output_dir", folder, *flags.split()],
            time.perf_counter(),
        )
        subprocess.run(
            command, check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": str(threads)}
        )
        seconds = time.perf_counter() - started
        records = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return [record for record in records if record["mode"] == "eval"], seconds


def seeds() -> None:
    print("seed  sampled         greedy          seconds")
    for seed in SEEDS:
        records, seconds = run(f"--seed {seed}", threads=2)
        moves = [
            f"{records[0][name]:.3f} -> {records[-1][name]:.3f}"
            for name in ("eval_reward", "eval_greedy_reward")
        ]
        print(f"{seed:4}  {'  '.join(moves)}  {seconds:7.0f}", flush=True)


def variants() -> None:
    print("Sampled accuracy, as mean ± standard deviation, after 0, 50 and 100 updates")
    for name, flags in VARIANTS.items():
        with ThreadPoolExecutor(2) as pool:
            runs = list(
                pool.map(run, [f"{_SHARED} {flags} --seed {seed}" for seed in SEEDS], [1] * len(SEEDS))
            )
        by_step = zip(*([record["eval_reward"] for record in records] for records, _ in runs), strict=True)
        cells = [f"{statistics.mean(x):.3f} ± {statistics.stdev(x):.3f}" for x in by_step]
        print(f"{name:8}  {'   '.join(cells)}", flush=True)


if __name__ == "__main__":
    {"seeds": seeds, "variants": variants}[sys.argv[1]]()
