"""Counts the false alarms of `plaingrpo diff` in long float32 runs of the sort task.

python -m tests.clean_pairs SEED...
"""

import contextlib
import io
import sys
import tempfile
from collections import Counter
from pathlib import Path

from plaingrpo.grpo import Config, train
from tests.diffing import diff

UPDATES = 100


def run(folder, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        cfg = Config(**options, task="sort", max_steps=UPDATES, output_dir=str(folder), disable_tqdm=True)
        list(train(cfg))
    return folder


def outcome(result):
    if result["ok"]:
        return "agree"
    if result["stage"] == "samples" and result["gap"] is None:  # another token, and not another log-prob
        return "a flipped token"
    return "false alarm"


def main(seeds):
    outcomes = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as scratch:
            first = run(Path(scratch, "first"), seed=seed)
            changes = {
                "split": {"per_device_train_batch_size": 64, "gradient_accumulation_steps": 4},
                "kernels": {"kernels": "fast"},
                "replay": {"kernels": "fast", "replay": str(first / "rollouts.jsonl")},
            }
            for name, change in changes.items():
                result = diff(first, run(Path(scratch, name), seed=seed, **change))
                outcomes[outcome(result)] += 1
                where = "" if result["ok"] else f" (update {result['step']}, {result['stage']})"
                print(f"seed {seed}, {name}: {outcome(result)}{where}", flush=True)
    print(dict(outcomes))


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]])
