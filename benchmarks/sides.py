"""One side of a speed comparison, in a process of its own: `python -m benchmarks.sides SIDE JOB_JSON`.

Every side trains the same model on the same prompts, with beta 0 and a reward that never ties.
The first step warms up and is not counted.
"""

import json
import os
import random
import re
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RELEASE = "d1d86ca"  # the commit that the side of this name runs
WORDS = "the of and to in is that for with as on by from this have not are was but they".split()

REPLY = WORDS[:12]
NEVER_WRITTEN = "<empty_output>"

Step = dict[str, float]  # "seconds", of which "sampling", and the completion "tokens"


@dataclass
class Job:
    prompts: int
    prompt_tokens: int
    new_tokens: int
    shared_tokens: int = 0  # with which every prompt begins
    turns: int = 1  # with a reply of 12 tokens between them
    group: int = 8
    micro_batch: int = 8
    dtype: str = "float32"
    steps: int = 2
    threads: int = 2
    device: str = "cpu"
    sampler_ranks: int = 0
    fsdp: bool = False
    model: str = ""
    stop: str = NEVER_WRITTEN  # the token that ends a completion

    def texts(self) -> list[str]:
        """Each word is one token."""
        rng = random.Random(0)
        count = self.prompts * (self.steps + 2)
        shared = rng.choices(WORDS, k=self.shared_tokens)
        own = [rng.choices(WORDS, k=self.prompt_tokens - len(shared)) for _ in range(count)]
        return [as_text(shared + words) for words in own]


def as_text(words: list[str]) -> str:
    return "".join(" " + word for word in words)


def peak_gigabytes() -> float:
    """This process's largest resident set so far."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


@contextmanager
def stopping_model(token: str = NEVER_WRITTEN) -> Iterator[str]:
    """The model with this stop token. It never writes the default, so every side samples the same amount."""
    from plaingrpo.models.hub import model_folder  # here, so that the other sides do not import plaingrpo

    source = model_folder(MODEL, weights=True)
    with tempfile.TemporaryDirectory() as folder:
        stop = json.loads((source / "vocab.json").read_bytes())[token]
        changes = {name: {"eos_token_id": stop} for name in ("config.json", "generation_config.json")}
        changes["tokenizer_config.json"] = {"eos_token": token}
        for file in source.iterdir():
            if file.name in changes:
                settings = json.loads(file.read_bytes()) | changes[file.name]
                Path(folder, file.name).write_text(json.dumps(settings), "utf-8")
            elif file.name != "special_tokens_map.json":
                Path(folder, file.name).symlink_to(file.resolve())
        yield folder


def measure(side: str, job: Job, launcher: Sequence[str] = ()) -> Step:
    """The side's mean step on rank 0, and the peak memory of its largest rank in GB."""
    command = [sys.executable, *launcher, "-m", "benchmarks.sides", side, json.dumps(asdict(job))]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(job.threads)}
    with tempfile.TemporaryDirectory() as release:
        if side == RELEASE:
            subprocess.run(f"git archive {RELEASE} | tar x -C {shlex.quote(release)}", shell=True, check=True)
            shutil.copy(__file__, f"{release}/benchmarks")
        folder = release if side == RELEASE else None
        done = subprocess.run(
            command, capture_output=True, encoding="utf-8", env=environment, cwd=folder, check=False
        )
    if done.returncode:
        raise SystemExit(f"{side} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    ranks: list[Step] = [json.loads(found) for found in re.findall(r"RESULT (\{.*?\})", done.stdout)]
    first = min(ranks, key=lambda result: result["rank"])
    return first | {"memory": max(result["memory"] for result in ranks)}


def compare(job: Job, sides: Sequence[tuple[str, str]], floor: float | None = None, rounds: int = 1) -> None:
    """Print a row for each (side, dtype). The ratios are to the first row."""
    header = f"{'':22}  s/step sampling  update tokens/s  peak GB   × time × memory"
    print(f"{header}  × floor" if floor else header)
    # A shared machine's speed drifts, so the sides take turns, and each one's fastest round counts.
    runs = [[measure(side, replace(job, dtype=dtype)) for side, dtype in sides] for _ in range(rounds)]
    best = [min(column, key=lambda r: r["seconds"]) for column in zip(*runs, strict=True)]
    first = best[0]
    for (side, dtype), result in zip(sides, best, strict=True):
        seconds = result["seconds"]
        cells = [seconds, result["sampling"], seconds - result["sampling"], result["tokens"] / seconds]
        cells += [result["memory"], seconds / first["seconds"], result["memory"] / first["memory"]]
        if floor:
            cells.append(seconds / floor)
        print(f"{side + ' ' + dtype:21}", *(f"{cell:8.2f}" for cell in cells), flush=True)


def _clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def never_ties(completions: list[Any], **_: Any) -> list[float]:
    return [float(n) for n in range(len(completions))]


def _plaingrpo(job: Job, folder: str, **options: Any) -> Iterator[Step]:
    from plaingrpo.grpo import Config, train

    rows = [{"prompt": text} for text in job.texts()]
    trainers = int(os.environ.get("WORLD_SIZE", 1)) - job.sampler_ranks
    if job.turns > 1:
        options["max_turns"] = job.turns
    if job.fsdp:
        options["fsdp"] = True
    cfg = Config(
        model=job.model,
        output_dir=f"{folder}/run",
        num_generations=job.group,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.prompts * job.group // job.micro_batch // trainers,
        max_completion_length=job.new_tokens,
        max_steps=job.steps + 2,  # we leave before the last, and so before the model is saved
        logging_steps=1,
        device=job.device,
        dtype=job.dtype,
        sampler_ranks=job.sampler_ranks,
        **options,
    )
    env = (lambda *_: as_text(REPLY)) if job.turns > 1 else None
    for record in train(cfg, reward=never_ties, env=env, train_dataset=rows):
        yield {
            "seconds": record["step_time"],
            "sampling": record["sampling_time"],
            "communication": record.get("communication_time", 0.0),
            "tokens": record["completions/mean_length"] * job.prompts * job.group * job.turns,
        }
        if record["step"] > job.steps:
            break


def _trl(job: Job, folder: str, **options: Any) -> Iterator[Step]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    steps: list[Step] = []

    class Timed(GRPOTrainer):  # type: ignore[misc]
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            started = _clock()
            result = super()._generate_single_turn(*args, **kwargs)
            steps[-1] |= {"sampling": _clock() - started, "tokens": sum(map(len, result[0]))}
            return result

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            steps.append({"seconds": -_clock()})

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["seconds"] += _clock()

    settings = GRPOConfig(
        folder,
        use_cpu=job.device == "cpu",
        bf16=job.dtype == "bfloat16",
        activation_checkpointing=False,
        num_generations=job.group,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=job.prompts * job.group // job.micro_batch,
        max_completion_length=job.new_tokens,
        max_steps=job.steps + 1,
        save_strategy="no",
        report_to="none",
        **options,
    )
    rows = Dataset.from_dict({"prompt": job.texts()})
    Timed(job.model, never_ties, settings, rows, callbacks=[Clock()]).train()
    yield from steps


def _transformers(job: Job, folder: str) -> Iterator[Step]:
    """`generate`, then a plain forward and backward pass with logits for completion tokens only."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).to(job.device)
    prompts = AutoTokenizer.from_pretrained(job.model)(job.texts(), return_tensors="pt")["input_ids"]
    assert prompts.shape[1] == job.prompt_tokens
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0, fused=True)
    autocast = partial(torch.autocast, job.device, torch.bfloat16, enabled=job.dtype == "bfloat16")
    for distinct in prompts.to(job.device).split(job.prompts)[: job.steps + 1]:
        started = _clock()
        batch = distinct.repeat_interleave(job.group, 0)
        with autocast():
            how = {"do_sample": True, "top_k": 0, "max_new_tokens": job.new_tokens}
            ids = model.generate(batch, attention_mask=torch.ones_like(batch), **how)
        sampled = _clock()
        new = ids.shape[1] - job.prompt_tokens
        is_stop = ids[:, -new:] == model.generation_config.eos_token_id
        mask = is_stop.cumsum(1) - is_stop.long() == 0  # up to the first stop token
        advantages = torch.linspace(-1, 1, job.group, device=job.device).repeat(job.prompts)[:, None] * mask
        for rows, A in zip(ids.split(job.micro_batch), advantages.split(job.micro_batch), strict=True):
            with autocast():
                logits = model(rows[:, :-1], logits_to_keep=new, use_cache=False).logits.float()
            losses = torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), rows[:, -new:].flatten(), reduction="none"
            )
            ((losses.view_as(A) * A).sum() / mask.sum()).backward()
            del logits, losses
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield {"seconds": _clock() - started, "sampling": sampled - started, "tokens": int(mask.sum())}


SIDES = {"plaingrpo": _plaingrpo, RELEASE: _plaingrpo, "plain": partial(_plaingrpo, kernels="plain")}
SIDES |= {"TRL": _trl, "transformers": _transformers}
# Its cache would otherwise take most of the machine's free memory.
_PAGES = {"num_blocks": 256, "block_size": 64, "max_batch_tokens": 1024}
SIDES["TRL-batching"] = partial(
    _trl, use_transformers_continuous_batching=True, transformers_continuous_batching_config=_PAGES
)


def main(side: str, job: Job) -> None:
    torch.set_num_threads(job.threads)
    with tempfile.TemporaryDirectory() as folder:
        steps = list(SIDES[side](job, folder))[1:]
    result = {name: statistics.mean(step[name] for step in steps) for name in steps[0]}
    result["memory"] = peak_gigabytes() if job.device == "cpu" else torch.cuda.max_memory_allocated() / 1e9
    result["rank"] = int(os.environ.get("RANK", 0))
    print(f"RESULT {json.dumps(result)}")


if __name__ == "__main__":
    main(sys.argv[1], Job(**json.loads(sys.argv[2])))
