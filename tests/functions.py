"""Rewards, environments and metrics that tests name on the command line, as a user would."""

import json
import os
import signal
import time
from pathlib import Path


def varied(completion_ids, **_):
    """Depends on the completion alone, and rarely ties."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def first_prompt_only(prompts, completion_ids, **_):
    """Every group but one ties."""
    return [float(sum(ids)) if p == "0?" else 0.0 for p, ids in zip(prompts, completion_ids, strict=True)]


def even_prompts(prompts, completion_ids, **_):
    """The groups of the prompts "1?", "3?" and so on tie."""
    return [sum(ids) * (1 - int(p[:-1]) % 2) for p, ids in zip(prompts, completion_ids, strict=True)]


def ragged_env(row, conversation):
    return None if len(conversation[-1]["content"]) % 3 == 0 else f"again {len(conversation)}"


def noting_metrics(predictions):
    with Path("calls.jsonl").open("a", encoding="utf-8") as file:
        file.write(json.dumps(predictions.prompts) + "\n")
    return {"rows": len(predictions.prompts)}


def faulty(completion_ids, trainer_state, **_):
    """As `varied`, but at step 2 rank 1 does what the file `fault` says."""
    if trainer_state.global_step == 2 and os.environ.get("RANK") == "1" and Path("fault").exists():
        fault = Path("fault").read_text("utf-8")
        if fault == "raise":
            raise ZeroDivisionError("planted")
        os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else time.sleep(600)
    return varied(completion_ids)


def eventful(completion_ids, trainer_state, **_):
    """As `varied`, but at step 2 the last rank runs the code in the file `event`."""
    is_last = int(os.getenv("RANK", "0")) == int(os.getenv("WORLD_SIZE", "1")) - 1
    if trainer_state.global_step == 2 and is_last and Path("event").exists():
        exec(Path("event").read_text("utf-8"))
    return varied(completion_ids)
