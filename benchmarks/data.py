"""Time and memory to read, check and tokenise 100,000 and 1,000,000 rows: `make bench-data`."""

import contextlib
import io
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.sides import MODEL, peak_gigabytes
from plaingrpo.data import open_tasks
from plaingrpo.grpo import Config
from plaingrpo.models import load


def write(path: Path, rows: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        if path.suffix == ".csv":
            print("question,answer", file=file)
        for n in range(rows):
            row = {"question": f"What is {n} plus {n % 97}?", "answer": str(n + n % 97)}
            print(",".join(row.values()) if path.suffix == ".csv" else json.dumps(row), file=file)


def read(path: Path) -> tuple[float, float]:
    """Seconds, and the peak memory in GB, which includes the model."""
    chat = load(MODEL, device="cpu").chat
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        open_tasks(Config(model=MODEL, train_file=str(path)), chat)
    return time.perf_counter() - started, peak_gigabytes()


def main() -> None:
    print("format       rows  seconds  peak GB")
    for suffix in ("jsonl", "csv"):
        for rows in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, f"data.{suffix}")
                write(path, rows)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, gigabytes = fresh.submit(read, path).result()
            print(f"{suffix:6} {rows:10,} {seconds:8.1f} {gigabytes:8.2f}", flush=True)


if __name__ == "__main__":
    main()
