"""What the three edits of docs/library.md do to held-out accuracy on the sort task."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plaingrpo.grpo import config_of, train
from plaingrpo.lab import compare

ROOT = Path(__file__).resolve().parent.parent
TEACHER = Path("runs/edits/teacher")  # a plain run, on a seed that no student has
METRICS = {"early_reward": "Sampled, at 50", "eval_reward": "Sampled", "eval_greedy_reward": "Greedy"}


def edited(title: str) -> str:
    """grpo.py, with the changes that docs/library.md shows under this heading."""
    page = (ROOT / "docs/library.md").read_text(encoding="utf-8")
    section = page.split(f"### {title}\n")[1]
    block = section.split("```diff\n")[1].split("```")[0]
    source = (ROOT / "grpo.py").read_text(encoding="utf-8")
    for hunk in re.split(r"(?m)^@@.*\n", block)[1:]:
        lines = hunk.splitlines(keepends=True)
        before = "\n" + "".join(line[1:] for line in lines if not line.startswith("+"))
        after = "\n" + "".join(line[1:] for line in lines if not line.startswith("-"))
        assert source.count(before) == 1, f"grpo.py should have these lines once:{before}"
        source = source.replace(before, after)
    return source


def run(source: str, **options: Any) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "mine.py")
        file.write_text(source, encoding="utf-8")
        for record in train(config_of(file)(task="sort", device="cpu", **options)):
            if record["mode"] == "eval" and record["step"] <= 50:
                record["early_reward"] = record["eval_reward"]
            yield record


if __name__ == "__main__":
    plain = (ROOT / "grpo.py").read_text(encoding="utf-8")
    if not (TEACHER / "final").exists():
        list(run(plain, seed=0, output_dir=str(TEACHER)))
    arms = {
        "plain": {"source": plain},
        "top entropy": {"source": edited("Top entropy")},
        "curriculum": {"source": edited("Curriculum")},
        "distillation": {"source": edited("Distillation"), "teacher": str(TEACHER / "final")},
    }
    compare(run, arms, METRICS)
