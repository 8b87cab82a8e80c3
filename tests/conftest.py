import os
from functools import cache

import pytest
import torch
from hypothesis import settings

from plaingrpo.fast import products, recomputing, tiled_head

import helpers

os.environ["PYTHONIOENCODING"] = "utf-8"  # what the tests read their processes' output as

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.path.parent.name == "slow":
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch):
    """Each test works in its own folder, on the CPU. Only those that ask for `report` wait for matplotlib."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.backends.mps, "is_available", cache(lambda: False))  # torch unwraps it
    torch.set_num_threads(2 if "parity" in request.path.parts else 1)
    if "report" not in request.fixturenames:
        monkeypatch.setattr("plaingrpo.report.one_run.write_or_warn", lambda folder: None)


@pytest.fixture
def small_limits(monkeypatch):
    """Every twin is on, even in a tiny model."""
    monkeypatch.setattr(recomputing, "_FEW_ACTIVATIONS", 0)
    monkeypatch.setattr(products, "LARGE_MATRIX", 0)
    monkeypatch.setattr(tiled_head, "_CPU_TILE", 5)


@pytest.fixture(params=[False, True], ids=["plain", "fast"])
def twins(request, small_limits):
    return request.param


@pytest.fixture
def passes(monkeypatch):
    """The shape of each forward pass's input. A hook on the model would make the twins step aside."""
    shapes, embed = [], torch.nn.functional.embedding

    def watched(ids, *rest):
        shapes.append(ids.shape)
        return embed(ids, *rest)

    monkeypatch.setattr(torch.nn.functional, "embedding", watched)
    return shapes


@pytest.fixture
def report():
    """Runs write their report.html."""


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return helpers.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    return helpers.write_model(tmp_path_factory.mktemp("vlm"), vision=True)


@pytest.fixture
def base(model):
    """The options of a small float64 run: 2 prompts × 4 completions an update, 3 updates an epoch."""
    rows = [{"prompt": f"{'ab' * n}{n}?", "answer": str(n)} for n in range(6)]
    return {
        "model": str(model),
        "train_file": helpers.write_rows("train.jsonl", rows),
        "reward": [helpers.function("varied")],
        "num_generations": 4,
        "max_completion_length": 6,
        "max_steps": 3,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "dtype": "float64",
        "disable_tqdm": True,
    }


@pytest.fixture
def eval_file():
    return helpers.write_rows("eval.jsonl", [{"prompt": f"held {n}", "answer": str(n)} for n in range(5)])


@pytest.fixture
def pictures(base, vlm):
    """The options of a run on rows with no, one and two images."""
    names = [[], ["a.png"], ["b.png", "a.png"], ["c.png"]]
    for seed, (name, size) in enumerate({"a.png": (20, 12), "b.png": (9, 30), "c.png": (16, 16)}.items()):
        helpers.noise_image(size, seed).save(name)
    rows = [{"question": f"Look {n}", "images": images} for n, images in enumerate(names)]
    return base | {"model": str(vlm), "train_file": helpers.write_rows("pictures.jsonl", rows)}


@pytest.fixture
def episodes(base):
    return base | {"env": helpers.function("ragged_env"), "max_turns": 3}


@pytest.fixture
def padding_idx():
    """For pins from when looking up the pad token gave its embedding no gradient."""
    with helpers.padding_idx():
        yield
