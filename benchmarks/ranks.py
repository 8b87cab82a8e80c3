"""Time and memory on several ranks, at one thread each, on the same global batch: `make bench-ranks`.

With ARGS=weights, the bytes that each weight of a block costs a rank under --fsdp --dtype bfloat16.
"""

import sys
import tempfile
from dataclasses import replace

from benchmarks.gpu import write_model
from benchmarks.sides import Job, measure, stopping_model
from plaingrpo.model import load

SIZES = {"vocab_size": 1024, "hidden_size": 896, "intermediate_size": 4864}
DEPTHS = (4, 16)


def torchrun(ranks: int) -> list[str]:
    return [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


def bytes_a_weight() -> None:
    """From two depths of one random model, so that Python, PyTorch and one gathered block cancel out."""
    job = Job(prompts=4, prompt_tokens=4, new_tokens=2, group=2, micro_batch=2, steps=1, threads=1)
    job = replace(job, dtype="bfloat16", fsdp=True)
    with tempfile.TemporaryDirectory() as scratch:
        models = [f"{scratch}/{depth}" for depth in DEPTHS]
        for model, depth in zip(models, DEPTHS, strict=True):
            write_model(model, SIZES | {"num_hidden_layers": depth})
        few, many = (sum(p.numel() for p in load(model).parameters()) for model in models)
        for trainers, samplers in [(2, 0), (4, 0), (2, 1), (4, 1)]:
            jobs = [replace(job, model=model, sampler_ranks=samplers) for model in models]
            low, high = (measure("plaingrpo", x, torchrun(trainers + samplers))["memory"] for x in jobs)
            print(
                f"{trainers} trainers, {samplers} samplers: {(high - low) * 1e9 / (many - few):.2f}",
                flush=True,
            )


def main() -> None:
    with stopping_model() as model:
        job = Job(prompts=4, prompt_tokens=40, new_tokens=32, threads=1, model=model)
        runs = {
            "1 rank": (job, []),
            "2 ranks": (job, torchrun(2)),
            "2 ranks, --fsdp": (replace(job, fsdp=True), torchrun(2)),
            "4 ranks": (job, torchrun(4)),
            "4 ranks, --fsdp": (replace(job, fsdp=True), torchrun(4)),
            "1 trainer, 1 sampler": (replace(job, sampler_ranks=1), torchrun(2)),
        }
        print(f"{'':22} s/step  peak GB of the largest rank")
        for name, (settings, launcher) in runs.items():
            result = measure("plaingrpo", settings, launcher)
            print(f"{name:22} {result['seconds']:6.1f} {result['memory']:8.2f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["weights"]:
        bytes_a_weight()
    else:
        main()
