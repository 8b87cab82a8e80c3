"""The paths that a GPU takes, on the pretend device of pretend.py."""

import errno
import os
import stat
from types import SimpleNamespace

import pytest
import torch

from plaingrpo import UserError, models, out_of_memory
from plaingrpo.core import warm_up
from plaingrpo.grpo import Config, log_probs
from plaingrpo.ranks.ranks import join_ranks
from plaingrpo.sampler import Sampling, sample

import helpers
from helpers import close, run, transformer
from pretend import DEVICE, pretend


def attention_calls(counts):
    return sum(n for name, n in counts.operations.items() if "attention" in name)


def test_the_pretend_device_has_a_gpus_rules(monkeypatch):
    with pretend(monkeypatch) as counts:
        x = torch.ones(3, device=DEVICE, requires_grad=True)
        assert (2 * x).device == x.new_tensor([1]).device == DEVICE and x.cpu().is_cpu
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(3)
        with pytest.raises(RuntimeError, match="two devices"):
            torch.ones(3)[x.long()]
        with pytest.raises(TypeError, match="float64"):
            x.double()
        x.cpu().double().sum().backward()
        assert x.grad.device == DEVICE
        counts.syncs = 0
        x.tolist(), x[0].item(), x.cpu(), x[x > 0]
        assert counts.syncs == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "fast", "LoRA", "resume", "pictures", "episodes"])
def test_a_run_on_the_device_equals_one_on_the_cpu(kind, base, eval_file, request, monkeypatch):
    options = request.getfixturevalue(kind) if kind in ("pictures", "episodes") else base
    options |= {"dtype": "float32", "max_steps": 2, "beta": 0.1, "adam_epsilon": 1e-4, "top_p": 0.99}
    options |= {"lora_r": 2} if kind == "LoRA" else {}
    options |= {"eval_file": eval_file, "kernels": kind} if kind in ("plain", "fast") else {}
    options |= {"num_iterations": 2, "lr_scheduler_type": "constant"} if kind == "resume" else {}
    expected = run(options)
    with pretend(monkeypatch) as counts:
        options |= {"device": str(DEVICE), "output_dir": "on"}
        if kind == "resume":
            run(options, max_steps=1)
        actual = run(options, resume=kind == "resume")
    assert attention_calls(counts) > 0
    assert [x["completion_ids"] for x in actual.rollouts] == [x["completion_ids"] for x in expected.rollouts]
    close(actual.weights, expected.weights, 1e-5)


def test_the_warm_up_runs_on_the_device_but_a_tiny_task_stays_on_the_cpu(monkeypatch):
    with monkeypatch.context() as patch:  # an optimizer would go on to ask the driver
        patch.setattr(torch.cuda, "is_available", lambda: True)
        assert models.open_model(Config(task="sort")).model.device.type == "cpu"
    with pretend(monkeypatch):
        model = transformer(dtype=torch.float32).to(DEVICE)
        before = model.lm_head.weight.detach().cpu()
        warm_up(model, [[{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]])
        assert not model.lm_head.weight.cpu().equal(before)


def test_operations_and_syncs_do_not_grow_with_lengths_or_branches(monkeypatch):
    found = []
    for rows in (4, 32):
        with pretend(monkeypatch) as counts:
            model = transformer(dtype=torch.float32, twins=True).to(DEVICE)
            prompts = [[n % 5] * (20 + n % 5) for n in range(rows)]
            completions = [[n % 17] * (10 + n) for n in range(rows)]
            counts.operations.clear()
            log_probs(model, prompts, completions)[0].sum().backward()
        found.append((attention_calls(counts), counts.operations.total(), counts.syncs))
    assert found[0] == found[1] and found[0][0] == 2 * 3 * 2 and found[0][2] <= 4  # layers × calls × passes


def test_decoding_on_the_device_is_the_same_while_completions_finish(monkeypatch):
    prompts, how = [[1, 2, 3]] * 4 + [[4, 5]] * 4, Sampling(max_new_tokens=64, stop_ids={0})
    expected = sample(transformer(dtype=torch.float32), prompts, range(8), how)
    with pretend(monkeypatch):
        actual = sample(transformer(dtype=torch.float32, twins=True).to(DEVICE), prompts, range(8), how)
    assert [c.ids for c in actual] == [c.ids for c in expected] and len({len(c.ids) for c in actual}) > 2


def gpu_settings():
    return {
        "products": torch.backends.cuda.matmul.allow_tf32,
        "convolutions": torch.backends.cudnn.allow_tf32,
        "cuDNN attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "filling": torch.utils.deterministic.fill_uninitialized_memory,
        "workspace": os.getenv("CUBLAS_WORKSPACE_CONFIG"),
    }


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"dtype": "bfloat16"}, {"products": True}),
        ({"dtype": "bfloat16", "tf32": False}, {"convolutions": False}),
        ({"tf32": True}, {"products": True}),
        ({"full_determinism": True}, {"deterministic": True, "filling": False, "workspace": ":4096:8"}),
    ],
)
def test_a_gpus_settings_hold_for_the_span_of_a_run(options, changes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    before = gpu_settings()
    with pytest.raises(ZeroDivisionError), join_ranks(Config(**options)):
        assert gpu_settings() == before | {"cuDNN attention": False} | changes
        raise ZeroDivisionError
    assert gpu_settings() == before


@pytest.mark.parametrize("options", [{"kernels": "plain"}, {"kernels": "fast"}])
def test_full_determinism_changes_no_number_on_the_cpu(episodes, options, small_limits, monkeypatch):
    """Here torch also fills new memory with NaN, so this shows that no twin reads any."""
    monkeypatch.setattr(torch.utils, "deterministic", SimpleNamespace())
    run(episodes | options, full_determinism=True).assert_equal_up_to_rounding(run(episodes | options))


def test_under_bfloat16_frozen_matrices_are_stored_so_if_that_loses_nothing(base):
    exact, chat = models.load(base["model"])
    exact.bfloat16().float()
    models.save(exact, chat, "exact")
    for folder, stored in [("exact", torch.bfloat16), (base["model"], torch.float32)]:
        options = base | {"model": folder, "dtype": "bfloat16", "lora_r": 2, "beta": 0.1}
        loaded = models.load(folder, "bfloat16")
        models.make_trainable(loaded.model, Config(**options))
        layer = loaded.model.layers[0].mlp.up_proj
        assert (layer.base.weight.dtype, layer.lora_A.dtype) == (stored, torch.float32)
        run(options).assert_identical(run(options, fsdp=True))  # which keeps float32


def test_tf32_on_a_cpu_gets_a_note(base, capsys):
    run(base, tf32=True, max_steps=1)
    assert "--tf32 does nothing" in capsys.readouterr().out


def test_decoding_reads_from_the_device_once_a_token(monkeypatch):
    reads = []
    for tokens in (10, 50):
        with pretend(monkeypatch) as counts:
            model = transformer(dtype=torch.float32, twins=True).to(DEVICE)
            sample(model, [[1, 2, 3], [4, 5]], range(2), Sampling(max_new_tokens=tokens))
        reads.append(counts.syncs)
    assert reads[1] - reads[0] == 40


def test_plain_attention_asks_for_no_shared_heads_beside_a_mask(monkeypatch):
    """On CUDA, those two together take the kernel whose memory is the square of the pack."""
    attend = torch.nn.functional.scaled_dot_product_attention
    heads = []

    def spy(q, k, v, mask, **options):
        heads.append((q.shape[1], k.shape[1], v.shape[1]))
        return attend(q, k, v, mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    transformer(num_attention_heads=4, num_key_value_heads=2)(torch.tensor([[1, 2, 3]]))
    assert set(heads) == {(4, 4, 4)}
    transformer(num_attention_heads=4, num_key_value_heads=2)(torch.tensor([[1]]))
    assert heads[-1] == (4, 2, 2)  # a single token has no square, and a copy of the cache would cost time


def test_a_macs_gpu_needs_the_torch_that_multiplies_rightly(monkeypatch):
    model = transformer()
    monkeypatch.setattr(type(model), "device", torch.device("mps"))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    with pytest.raises(ValueError, match=r"torch 2\.14"):
        model(torch.tensor([[1]]))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has only the older switch")
@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_that_was_turned_on_by_torchs_newer_switch_is_put_back(tf32):
    program = f"""
import torch
from plaingrpo.grpo import Config
from plaingrpo.ranks.ranks import join_ranks
torch.cuda.is_available = lambda: True
torch.backends.fp32_precision = "tf32"
with join_ranks(Config(tf32={tf32})):
    print(torch.backends.cuda.matmul.fp32_precision)
print(torch.backends.cuda.matmul.fp32_precision)
"""
    assert helpers.python("-c", program).stdout.split() == ["tf32" if tf32 else "ieee", "tf32"]


@pytest.mark.parametrize(
    "words", ["CUDA out of memory", "not enough memory: you tried", "Invalid buffer size: 9 GB"]
)
def test_each_systems_words_for_no_memory_name_the_flag(words):
    with pytest.raises(UserError, match="--size"), out_of_memory("--size"):
        raise RuntimeError(words)


def test_a_file_system_that_cannot_sync_a_folder_still_takes_a_run(base, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    assert run(base, max_steps=1).weights
