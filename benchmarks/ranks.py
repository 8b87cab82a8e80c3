"""One rank against two, at one thread each, on the same global batch: `make bench-ranks`."""

from dataclasses import replace

from benchmarks.sides import Job, endless_model, measure

_TWO = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def main() -> None:
    with endless_model() as model:
        job = Job(prompts=4, prompt_tokens=40, new_tokens=32, threads=1, model=model)
        runs = {
            "1 rank": (job, []),
            "2 ranks": (job, _TWO),
            "1 trainer, 1 sampler": (replace(job, sampler_ranks=1), _TWO),
        }
        print(f"{'':22} s/step  communicating or waiting (rank 0)  peak GB")
        for name, (settings, launcher) in runs.items():
            r = measure("plaingrpo", settings, launcher)
            print(
                f"{name:22} {r['seconds']:6.1f} {r['communication'] / r['seconds']:34.1%} {r['memory']:8.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
