import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from plaingrpo import UserError
from plaingrpo.audit import check

import helpers
import planted
from helpers import BOS, END, plain_logps
from planted import FAULTS, FLAGS, PAIRS, trace


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_no_false_alarm_in_200_correct_traces(dtype):
    assert [seed for seed in range(200) if planted.raises_a_false_alarm(seed, dtype)] == []


@pytest.mark.parametrize("faults", [(fault,) for fault in FAULTS] + PAIRS, ids=" + ".join)
def test_planted_causes_are_named(faults):
    assert planted.outcome(0, torch.float32, faults) == "named"


def test_the_first_difference_is_shown_with_both_values_and_nothing_is_guessed():
    arrays = trace(0)
    right = float(arrays["logps_grad"][3, 0])
    arrays["logps_grad"][3, 0] = 0.5
    verdict = check(arrays, **FLAGS)
    assert (verdict.ok, verdict.stage, verdict.causes) == (False, "logps_grad", [])
    assert f"[3, 0]: yours 0.5, reference {str(right)[:6]}" in str(verdict)
    assert "tolerance" in str(verdict) and "No known cause" in str(verdict)


def test_when_several_causes_fit_all_are_listed():
    arrays = trace(0, faults=["no clipping", "old ignored"])
    verdict = check({name: x for name, x in arrays.items() if name != "loss"}, **FLAGS)
    assert (
        len(verdict.causes) == 2 and "REINFORCE" in str(verdict) and "cannot tell them apart" in str(verdict)
    )


def test_an_advantage_fault_is_found_from_the_gradient_alone():
    arrays = trace(0, faults=["population std"])
    del arrays["advantages"]
    assert "population" in check(arrays, **FLAGS).causes[0]


def test_tolerances_follow_the_dtype():
    rounded = {name: x.double() for name, x in trace(0, torch.bfloat16).items()}
    assert check(rounded, "bfloat16", **FLAGS).ok
    assert "--precision bfloat16" in check(rounded, **FLAGS).causes[0]


def test_a_weak_trace_gets_warnings():
    arrays = {
        "rewards": [1, 1],
        "group": [0, 0],
        "completion_mask": [[1], [1]],
        "logps": [[-1.0], [-2.0]],
        "loss": 0.0,
    }
    verdict = check(arrays)
    for weakness in ("ratio is 1 everywhere", "equal lengths", "all advantages are 0"):
        assert verdict.ok and weakness in str(verdict)
    assert check(trace(0), **FLAGS).warnings == []


@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 1e30])
def test_junk_in_masked_positions_is_ignored(junk):
    arrays = trace(0)
    for name in ("logps", "old_logps", "ref_logps", "logps_grad"):
        arrays[name] = arrays[name].where(arrays["completion_mask"].bool(), junk)
    assert check(arrays, **FLAGS).ok


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"group": None}, "lacks the array group"),
        ({"ref_logps": None}, "needs the array ref_logps"),
        (dict.fromkeys(["advantages", "loss", "logps_grad"]), "nothing to check"),
        ({"advantages": np.zeros(3)}, r"advantages has shape \[3\]"),
        ({"logps": np.full((16, 12), np.nan)}, r"logps\[0, 0\] is NaN"),
        ({"completion_mask": np.full((16, 12), 0.5)}, "only 0 and 1"),
        ({"rewards": np.array([None] * 16)}, "pickled objects"),
    ],
)
def test_a_malformed_trace_is_refused(change, cause):
    np.savez("trace.npz", **{name: x for name, x in (trace(0) | change).items() if x is not None})
    with pytest.raises(UserError, match=cause):
        check("trace.npz", **FLAGS)


def test_absurd_and_damaged_files_are_refused_unread():
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("logps.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
        )
    for name in ("junk.npz", "junk.safetensors", "junk.pt"):
        Path(name).write_bytes(b"junk" * 9)
    for name, cause in {
        "huge.npz": "too large",
        "junk.pt": "never loaded",
        "junk.npz": "zip",
        "junk.safetensors": "header",
    }.items():
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            check(name)


def test_the_command_and_its_exit_statuses():
    save_file(trace(0, torch.bfloat16), "good.safetensors")
    np.savez("bad.npz", **trace(0, faults=["population std"]))
    good, bad, absent = (
        helpers.python("-m", "plaingrpo.audit", "check", name, "--beta", "0.1", "--json")
        for name in ("good.safetensors", "bad.npz", "absent.npz")
    )
    assert [done.returncode for done in (good, bad, absent)] == [0, 1, 2]
    assert json.loads(good.stdout) == {"ok": True, "stage": None, "causes": []}
    assert (
        json.loads(bad.stdout)["stage"] == "advantages"
        and "population" in json.loads(bad.stdout)["causes"][0]
    )
    assert absent.stderr.startswith("error: cannot read the trace absent.npz")


PROMPTS, COMPLETIONS = [[BOS, 20], [BOS, 21, 22, 23]], [[30, 31, 32], [33, 34, END]]


def scored(model, fault, row):
    prompt, completion = PROMPTS[row], COMPLETIONS[row]
    if fault == "shifted":
        logits = model.lm_head(model(torch.tensor([prompt + completion])))[0, len(prompt) :]
        return (logits / 0.7).log_softmax(1)[range(3), completion]
    before = {
        "padding": [END] * (4 - len(prompt)),
        "leakage": (PROMPTS[0] + COMPLETIONS[0]) * row,
        "bos": [BOS],
    }
    return plain_logps(
        model, before.get(fault, []) + prompt, completion, 1 if fault == "temperature" else 0.7
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (None, None),
        ("temperature", "temperature is missing"),
        ("shifted", "shifted by one"),
        ("padding", "padding is attended"),
        ("leakage", "leakage"),
        ("bos", "BOS is doubled"),
    ],
)
def test_the_model_side(model, fault, words):
    theirs = helpers.open_model(model, torch.float32)
    arrays = {
        "rewards": [1, 0],
        "group": [0, 0],
        "completion_mask": [[1] * 3] * 2,
        "completion_ids": COMPLETIONS,
    }
    arrays |= {"prompt_ids": [[END, END, *PROMPTS[0]], PROMPTS[1]], "prompt_mask": [[0, 0, 1, 1], [1] * 4]}
    arrays["logps"] = torch.stack([scored(theirs, fault, row) for row in range(2)])
    verdict = check(arrays, model=model, temperature=0.7)
    assert verdict.stage == (fault and "logps") and [words in cause for cause in verdict.causes] == [
        True
    ] * bool(fault)
    if fault == "bos":  # also when the ids themselves hold it twice, and the log-probs fit them
        arrays |= {
            "prompt_ids": [[END, END, BOS, *PROMPTS[0]], [BOS, *PROMPTS[1]]],
            "prompt_mask": [[0, 0, 1, 1, 1], [1] * 5],
        }
        assert check(arrays, model=model, temperature=0.7).stage == "prompt_ids"
