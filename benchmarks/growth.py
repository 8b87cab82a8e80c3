"""How a step's time and memory grow when one size is ten times as large: `make bench-growth`."""

from dataclasses import replace

from benchmarks.sides import Job, measure, stopping_model


def main() -> None:
    with stopping_model() as model:
        base = Job(prompts=1, prompt_tokens=64, new_tokens=32, steps=1, model=model)
        jobs = {
            "8 completions, 64 + 32 tokens": base,
            "320 new tokens": replace(base, new_tokens=320),
            "640 prompt tokens": replace(base, prompt_tokens=640),
            "80 completions": replace(base, group=80),
            "3 turns of 8 tokens": replace(base, new_tokens=8, turns=3),
            "30 turns of 8 tokens": replace(base, new_tokens=8, turns=30),
        }
        print(f"{'':30} sampling s  update s  peak GB")
        for name, job in jobs.items():
            result = measure("plaingrpo", job)
            update = result["seconds"] - result["sampling"]
            print(f"{name:30} {result['sampling']:10.1f} {update:9.1f} {result['memory']:8.2f}", flush=True)


if __name__ == "__main__":
    main()
