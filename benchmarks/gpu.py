"""Check a GPU against the CPU, then time it beside a plain transformers loop: `python -m benchmarks.gpu`.

The model has Qwen2.5-0.5B's shape and random weights, so nothing is downloaded. Without CUDA the same
steps run on the CPU, with a small model.
"""

import argparse
import json
import tempfile

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor

from benchmarks.sides import WORDS, Job, compare
from plaingrpo.chat.source import Source
from plaingrpo.grpo import Config, log_probs
from plaingrpo.model import save
from plaingrpo.models import load, open_model
from plaingrpo.models.weights import load_model
from plaingrpo.sampler import Sampling, sample

QWEN = {"vocab_size": 151936, "hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
SMALL = {"vocab_size": 8192, "hidden_size": 224, "intermediate_size": 512, "num_hidden_layers": 2}
LIMITS = {"float32": (1e-3, 1e-3), "bfloat16": (0.15, 0.1)}  # of a log-prob, and of the gradient (relative)


def write_model(folder: str, sizes: dict[str, int]) -> None:
    config = sizes | {"model_type": "qwen2", "num_attention_heads": 14, "num_key_value_heads": 2}
    config |= {"rope_theta": 1e6, "tie_word_embeddings": True, "eos_token_id": 0, "pad_token_id": 0}
    # A byte-level BPE in which each of the benchmark's words is one token.
    words = ["<|endoftext|>", *("Ġ" + word for word in WORDS)]
    pieces = dict.fromkeys(word[:n] for word in words[1:] for n in range(2, len(word) + 1))
    vocabulary = [words[0], *sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces]
    merges = [(piece[:-1], piece[-1]) for piece in pieces]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    files = {"config.json": config, "tokenizer_config.json": {"eos_token": words[0], "pad_token": words[0]}}
    texts = {name: json.dumps(x) for name, x in files.items()} | {"tokenizer.json": tokenizer.to_str()}
    source = Source("random", {name: text.encode() for name, text in texts.items()})
    model = load_model(source, torch.float32, torch.device("cpu"))
    save(model, folder)


def scored(model: torch.nn.Module, prompts: list[list[int]], ids: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The completions' log-probs, and the gradient of a weighted sum of them."""
    model.zero_grad()
    logps, _, mask = log_probs(model, prompts, ids)
    (logps * torch.linspace(-1, 2, len(ids))[:, None]).sum().backward()
    return logps[mask].detach(), torch.cat([p.grad.flatten().cpu() for p in model.parameters()])


def agrees(folder: str, device: str, dtype: str) -> bool:
    """The sampler's and the update's numbers on the device, against the plain float32 model on the CPU."""
    model = load(folder, dtype, device).model
    prompts = [[*range(1, 40), *range(100 * n, 107 * n)] for n in (1, 2, 3) for _ in range(3)]
    drawn = sample(model, prompts, range(len(prompts)), Sampling(max_new_tokens=40))
    ids = [completion.ids[: 40 - 4 * n] for n, completion in enumerate(drawn)]
    sampled = torch.tensor([x for n, c in enumerate(drawn) for x in c.logps[: len(ids[n])]])
    logps, gradient = scored(model, prompts, ids)
    plain = open_model(Config(model=folder, device="cpu", kernels="plain")).model
    expected, expected_gradient = scored(plain, prompts, ids)
    gaps = [float((x - expected).abs().max()) for x in (sampled, logps)]
    error = float((gradient - expected_gradient).norm() / expected_gradient.norm())
    is_close = all(gap <= LIMITS[dtype][0] for gap in gaps) and error <= LIMITS[dtype][1]
    errors = f"sampler {gaps[0]:.1e}, log-probs {gaps[1]:.1e}, gradient {error:.1e}"
    print(f"{dtype:9} against the CPU: {errors}: {'agrees' if is_close else 'DIFFERS'}", flush=True)
    return is_close


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    best = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=best)
    device = parser.parse_args().device
    if device == "cuda":
        job = Job(prompts=8, prompt_tokens=128, new_tokens=192, threads=torch.get_num_threads())
    else:
        job = Job(prompts=2, prompt_tokens=32, new_tokens=16)
    print(f"torch {torch.__version__} on", torch.cuda.get_device_name() if device == "cuda" else "the CPU")
    with tempfile.TemporaryDirectory() as job.model:
        write_model(job.model, QWEN if device == "cuda" else SMALL)
        results = [agrees(job.model, device, dtype) for dtype in LIMITS]
        torch.cuda.empty_cache()
        job.device = device
        print(f"{job.prompts} prompts of {job.prompt_tokens} tokens × {job.group}, {job.new_tokens} new")
        for dtype in LIMITS:
            compare(job, [("plaingrpo", dtype), ("transformers", dtype)])
    raise SystemExit(not all(results))


if __name__ == "__main__":
    main()
