"""Seconds a step and peak memory, beside the last release, TRL and a transformers loop: `make bench`."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from benchmarks.sides import NEVER_WRITTEN, RELEASE, REPLY, SIDES, Job, compare, stopping_model
from plaingrpo.fast import products
from plaingrpo.models.hub import open_source

WORKLOADS = {
    "short": Job(prompts=4, prompt_tokens=40, new_tokens=32, steps=3),
    "GSM8K-like": Job(prompts=2, prompt_tokens=80, new_tokens=128, steps=2),
    "few-shot": Job(prompts=2, prompt_tokens=570, new_tokens=32, steps=1),
    "shared": Job(prompts=4, prompt_tokens=540, shared_tokens=500, new_tokens=32, group=4, micro_batch=16),
    "episodes": Job(prompts=1, prompt_tokens=40, new_tokens=8, turns=6),
    "uneven": Job(prompts=4, prompt_tokens=40, new_tokens=128, stop="."),
}


def peak_flops(product: Callable[[Tensor, Tensor], Tensor], device: str) -> float:
    """The best rate seen in four seconds of large float32 products."""
    size = 2048
    matrix = torch.randn(size, size, device=device)
    times: list[float] = []
    while sum(times) < 4:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def necessary_flops(job: Job) -> float:
    """Of weight products: each token meets each weight once in sampling, and three times in the update."""
    c = open_source(job.model).decoder
    attention = 2 * (c.num_attention_heads + c.num_key_value_heads) * c.head_dim
    body = c.num_hidden_layers * c.hidden_size * (attention + 3 * c.intermediate_size)
    rows = job.prompts * job.group
    sampled = job.turns * job.new_tokens
    inputs = job.shared_tokens + job.prompts * (job.prompt_tokens - job.shared_tokens)
    inputs += rows * (sampled - 1 + (job.turns - 1) * len(REPLY))
    return 2 * 4 * (body * inputs + c.hidden_size * c.vocab_size * rows * sampled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32"])
    parser.add_argument("--steps", type=int, help="timed steps, after one to warm up")
    parser.add_argument("--rounds", type=int, default=1, help="of all sides in turn; the fastest counts")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    ways = {"default": torch.nn.functional.linear}
    if args.device == "cpu" and products.HAS_ONEDNN:
        ways["oneDNN"] = products.onednn_product
    peaks = {name: peak_flops(product, args.device) for name, product in ways.items()}
    instructions = torch.backends.cpu.get_cpu_capability()
    print(f"CPU: {products.CPU.get('cpu_name', '')}, {instructions}, {args.threads} threads.")
    print(f"float32 GFLOP/s on {args.device}:", ", ".join(f"{k} {x / 1e9:.0f}" for k, x in peaks.items()))
    if "TRL" in args.sides and args.device == "cpu":
        print("On CPU only, TRL also projects prompts to the vocabulary. The transformers loop does not.")
    for name in args.workloads:
        with stopping_model(WORKLOADS[name].stop) as model:
            job = replace(WORKLOADS[name], threads=args.threads, device=args.device, model=model)
            job.steps = args.steps or job.steps
            floor = necessary_flops(job) / max(peaks.values()) if job.stop == NEVER_WRITTEN else None
            sizes = f"{job.prompts} × {job.prompt_tokens} tokens, {job.turns} × {job.new_tokens} new"
            print(f"\n{name}: {sizes}; " + (f"float32 floor {floor:.1f} s" if floor else "compare tokens/s"))
            # The others have no episodes, and need too much memory for 16 long rows at once.
            ours = ("plaingrpo", RELEASE, "plain")
            sides = [s for s in args.sides if s in ours or name not in ("shared", "episodes")]
            pairs = [(side, dtype) for dtype in args.dtypes for side in sides]
            pairs = [(s, dtype) for s, dtype in pairs if dtype == "float32" or s in ("plaingrpo", "TRL")]
            compare(job, pairs, floor, args.rounds)


if __name__ == "__main__":
    main()
