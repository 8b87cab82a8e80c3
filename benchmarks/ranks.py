"""Time and memory on several ranks, at one thread each, on the same global batch: `make bench-ranks`."""

from dataclasses import replace

from benchmarks.sides import Job, measure, stopping_model


def torchrun(ranks: int) -> list[str]:
    return [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]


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
    main()
