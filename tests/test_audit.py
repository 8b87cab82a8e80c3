import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from plaingrpo import UserError
from plaingrpo.audit import check, probe

import helpers
import planted
from helpers import BOS, END, plain_logps
from planted import FAULTS, FLAGS, PAIRS, TRAINERS, trace


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_no_false_alarm_in_200_correct_traces(dtype):
    assert [seed for seed in range(200) if planted.raises_a_false_alarm(seed, dtype)] == []


@pytest.mark.slow
@pytest.mark.parametrize("faults", [(fault,) for fault in FAULTS] + PAIRS, ids=" + ".join)
def test_planted_causes_are_named(faults):
    assert planted.outcome(0, torch.float32, faults) == "named"


@pytest.mark.slow
def test_the_first_difference_is_shown_with_both_values_and_nothing_is_guessed():
    arrays = trace(0)
    right = float(arrays["logps_grad"][3, 0])
    arrays["logps_grad"][3, 0] = 0.5
    verdict = check(arrays, **FLAGS)
    assert (verdict.ok, verdict.stage, verdict.causes) == (False, "logps_grad", [])
    assert f"[3, 0]: yours 0.5, reference {str(right)[:6]}" in str(verdict)
    assert "tolerance" in str(verdict)
    assert "No known cause" in str(verdict)


def test_when_several_causes_fit_all_are_listed():
    arrays = trace(0, faults=["k2"])
    verdict = check({name: x for name, x in arrays.items() if name != "loss"}, **FLAGS)
    assert len(verdict.causes) == 2
    assert "k3+" in str(verdict)
    assert "cannot tell them apart" in str(verdict)


def ids(verdict, kind=None):
    return {finding.id for finding in verdict.findings if kind in (None, finding.kind)}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_passes_under_its_own_like_and_under_no_other(name, monkeypatch):
    beta, faults = TRAINERS[name]
    arrays = trace(1, torch.float64, faults, beta, drift=0.6)
    monkeypatch.setattr("plaingrpo.audit.compare.diagnose", lambda *_: [])  # for speed
    arrays.setdefault("sampler_logps", arrays["old_logps"])
    passes = [like for like in TRAINERS if check(arrays, like=like, max_completion_length=16).ok]
    assert passes == (["verl", name] if name == "verl_0_9" else [name])  # verl's, with one micro-batch


def test_with_no_flags_constants_are_estimated_bugs_come_first_and_findings_can_be_accepted():
    arrays = trace(1, faults=["epsilon 1e-6", "clip 1.272", "sequence mean", "KL subtracted"], beta=0.037)
    verdict = check(arrays)
    assert verdict.explained
    assert not verdict.ok
    assert verdict.findings[0].id == "kl_sign=subtracted"
    assert ids(verdict, "convention") == {"std_epsilon", "epsilon_high", "normalizer=sequence", "beta"}
    assert all(
        flag in str(verdict) for flag in ("--std_epsilon 1e-06", "--epsilon_high 0.272", "--beta 0.037")
    )
    assert all(0 < finding.size <= 2 for finding in verdict.findings)
    flags = {"epsilon_high": 0.272, "beta": 0.037, "accept": ids(verdict, "convention")}
    assert check(arrays, **flags).stage == "loss"
    assert check(arrays, **flags | {"accept": ids(verdict)}).ok
    with pytest.raises(UserError, match="'sign' is not the id"):
        check(arrays, accept=["sign"])


def test_a_difference_in_the_logged_loss_alone_is_a_value():
    verdict = check(trace(0, faults=["REINFORCE"], beta=0, drift=0))
    assert ids(verdict) == ids(verdict, "value") == {"logged=reinforce"}
    arrays = trace(0)
    assert ids(check(arrays | {"loss": arrays["loss"] / 4}, **FLAGS), "value") == {"logged_factor"}


def test_beta_is_read_off_the_loss_but_an_offset_is_never_fitted():
    verdict = check(trace(0, faults=["KL detached"], beta=0.02))
    assert ids(verdict, "bug") == {"kl_term=detached"}
    assert "--beta 0.02" in str(verdict)
    for seed in range(4):
        arrays = trace(seed, beta=0)
        verdict = check(arrays | {"loss": arrays["loss"] + 0.00137 * (seed + 1)})
        assert not verdict.explained
        assert verdict.findings == []
        assert "gradient is reproduced" in str(verdict)


def test_when_nothing_fits_nothing_is_named():
    arrays = trace(0, faults=["plain k3"])
    far = (arrays["ref_logps"] - arrays["logps"] > 0.4) & arrays["completion_mask"].bool()
    arrays["logps_grad"] += 1e-3 * far
    verdict = check(arrays, **FLAGS, accept=["use_bias_correction_kl=false"])
    assert not verdict.ok
    assert not verdict.explained
    assert verdict.findings == []


def test_a_large_trace_is_searched_on_a_few_rows_and_checked_on_all():
    arrays = trace(
        0, faults=["dual clip", "mean of micro-batch means", "plain k3"], beta=0.001, rows=32, width=256
    )
    assert ids(check(arrays)) == {"delta", "normalizer=micro_batch", "beta", "use_bias_correction_kl=false"}


def test_a_loss_without_its_gradient_is_explained_only_beyond_chance():
    for dtype, found in ((torch.float32, {"normalizer=sequence"}), (torch.bfloat16, set())):
        arrays = trace(0, dtype, ["sequence mean"]) | {"logps_grad": None}
        assert ids(check(arrays, **FLAGS)) == found


def test_traces_are_taken_as_trainers_hold_them():
    arrays = trace(0, faults=["sequence mean"])
    mask, flags = arrays["completion_mask"].bool(), FLAGS | {"loss_type": "grpo"}
    last, column = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True)), arrays["rewards"][:, None]
    wide = {"advantages": arrays["advantages"][:, None] * mask, "rewards": column.where(last, 0)}
    packed = {name: x[mask] if x.shape == mask.shape else x for name, x in (arrays | wide).items()}
    edges = torch.cat([torch.zeros(1), mask.sum(1).cumsum(0)]).int()
    for other in (
        arrays | wide,
        arrays | {"rewards": column.expand_as(mask)},
        arrays | {name: arrays[name][:, None] for name in ("rewards", "advantages", "group")},
        arrays | {"rewards": None, "group": None},
        packed | {"cu_seqlens": edges},
        {name: x[None] if x.numel() > 16 else x for name, x in packed.items()}
        | {"position_ids": (mask.cumsum(1) - 1)[mask][None]},
    ):
        assert check(other, **flags).ok
        assert ids(check(other, **FLAGS)) == {"normalizer=sequence"}
    with pytest.raises(UserError, match="cu_seqlens must cut"):
        check(packed | {"cu_seqlens": edges + 1})


def test_the_mask_is_checked_against_a_stop_id():
    arrays = trace(0)
    lengths = arrays["completion_mask"].sum(1, keepdim=True)
    for shift, found in {1: set(), 0: {"stop_token=masked"}, 2: {"stop_token=repeated"}}.items():
        arrays["completion_ids"] = torch.where(torch.arange(12) >= lengths - shift, 2, 7)
        assert (
            ids(check(arrays, stop_id=2, **FLAGS), "bug")
            == ids(check(arrays | {"stop_id": 2}, **FLAGS))
            == found
        )


def test_no_remark_contradicts_the_trace():
    on_policy = trace(0, faults=["old ignored"], beta=0) | {"ref_logps": None}
    assert "reference, not" not in str(check(on_policy))
    gentle = trace(0, faults=["product ratio"], drift=0.05)
    assert "no ratio leaves" not in str(check(gentle, **FLAGS))
    assert "no ratio leaves" in str(check(trace(0, drift=0.05), **FLAGS))


@pytest.mark.parametrize("name", TRAINERS)
def test_the_probe_passes_a_trainer_under_its_like(name):
    beta, faults = TRAINERS[name]
    verdict = probe(lambda t: planted.step(t, faults, beta), like=name, max_completion_length=16)
    assert verdict.ok, verdict
    assert not any("weak" in warning for warning in verdict.warnings), verdict


def test_the_probe_names_the_objective_and_sees_tied_fractions():
    def step(t):
        R = t["rewards"].view(-1, 8)
        A = (
            (R - R.cumsum(1)[:, -1:].float() / 8 - (R % 1 != 0) * (R.std(1, keepdim=True) == 0) * 6e-8)
            / (R.std(1, keepdim=True) + 1e-6)
        ).flatten()
        return {
            "advantages": A,
            "loss": planted.loss(t, A, ["dual clip 3", "capped KL", "sequence mean"], 0.001),
        }

    verdict = probe(step)
    assert verdict.explained
    assert not ids(verdict, "bug")
    assert "rewards of 0.7" in verdict.warnings[0]
    for flags in ("--std_epsilon 1e-06", "--delta 3", "--kl_cap 10", "--loss_type grpo", "--beta 0.001"):
        assert flags in str(verdict)


def test_the_probe_sees_lone_groups_pooled_rows_and_a_wrong_result():
    def lone(t):
        alone = torch.bincount(t["group"])[t["group"]] == 1
        return {"advantages": planted.step(t)["advantages"].where(~alone, t["rewards"] / 1.0001)}

    assert ids(probe(lone), "convention") == {"lone_group=reward"}
    pooled = probe(lambda t: {"loss": -(t["logps"] * t["completion_mask"]).mean().exp() * t["advantages"][0]})
    assert ids(pooled, "bug") == {"rows=pooled"}
    with pytest.raises(UserError, match="must return a dict"):
        probe(lambda t: t["logps"].sum())


@pytest.mark.slow
def test_the_probes_inputs_go_through_a_file():
    assert helpers.python("-m", "plaingrpo.audit", "probe", "inputs.npz").returncode == 0
    t = {name: torch.from_numpy(x) for name, x in np.load("inputs.npz").items()}
    results = planted.step(t | {"logps": (leaf := t["logps"].clone().requires_grad_())}, ["k1"])
    verdict = check(t | results | {"logps_grad": torch.autograd.grad(results["loss"], leaf)[0]}, beta=0.1)
    assert ids(verdict) == {"kl_estimator=k1", "use_bias_correction_kl=false"}


def test_an_advantage_fault_is_found_from_the_gradient_alone():
    arrays = trace(0, faults=["population std"])
    del arrays["advantages"]
    assert "population" in check(arrays, **FLAGS).causes[0]


def test_tolerances_follow_the_dtype():
    rounded = {name: x.double() for name, x in trace(0, torch.bfloat16).items()}
    assert check(rounded, "bfloat16", **FLAGS).ok
    assert "--precision bfloat16" in check(rounded, **FLAGS).causes[0]
    assert check(rounded, accept=["precision"], **FLAGS).ok


def test_a_weak_trace_gets_warnings_and_one_without_advantages_is_refused():
    arrays = {"group": [0, 0], "completion_mask": [[1], [1]], "logps": [[-1.0], [-2.0]], "loss": 0.0}
    verdict = check(arrays | {"rewards": [1, 0]})
    assert verdict.ok
    assert "ratio is 1" in str(verdict)
    assert "equal lengths" in str(verdict)
    assert check(trace(0), **FLAGS).warnings == []
    with pytest.raises(UserError, match="advantages are 0"):
        check(arrays | {"rewards": [1, 1]})
    assert not check(arrays | {"rewards": [1, 1], "advantages": [1.0, 1.0]}).ok


@pytest.mark.parametrize("stray", [1e-12, -1.0, float("nan"), float("inf")])
def test_a_gradient_on_padding_is_a_bug(stray):
    arrays = trace(0)
    arrays["logps_grad"][tuple((arrays["completion_mask"] == 0).nonzero()[-1])] = stray
    verdict = check(arrays, **FLAGS)
    assert verdict.stage == "logps_grad"
    assert ids(verdict) == ids(verdict, "bug") == {"logps_grad=padding"}
    assert check(arrays, **FLAGS, accept=ids(verdict)).ok


def test_a_finding_on_the_mask_accounts_for_the_gradient_on_padding():
    assert ids(check(trace(0, faults=["padding trained"]), **FLAGS)) == {"mask=padding"}


@pytest.mark.parametrize("name", ["rewards", "advantages", "loss", "logps_grad"])
def test_a_misspelt_result_never_passes(name):
    arrays = trace(0)
    assert check(arrays | {"step": 3}, **FLAGS).ok
    arrays[name.upper()] = arrays.pop(name)
    verdict = check(arrays, **FLAGS)
    assert verdict.stage == name
    assert ids(verdict) == {"arrays=unknown"}


@pytest.mark.parametrize(
    ("like", "array"),
    [("verl_0_9", "ref_logps"), ("openrlhf", "ref_logps"), ("open_instruct", "sampler_logps")],
)
def test_a_preset_needs_the_arrays_that_its_flags_need(like, array):
    with pytest.raises(UserError, match=array):
        check(trace(0, beta=0) | {array: None}, like=like)


def test_a_preset_passes_without_an_array_that_reaches_no_result():
    arrays = trace(0, faults=["sequence mean"], beta=0) | {"ref_logps": None}
    assert check(arrays, like="paper", beta=0).ok
    assert check(arrays | {"loss": None, "logps_grad": None}, like="paper").ok


@pytest.mark.parametrize(
    ("gap", "found"), [(0.1, set()), (1, {"sampler_logps=far"}), (-2, {"sampler_logps=far"})]
)
def test_a_sampler_that_is_far_from_the_old_policy_is_a_bug(gap, found):
    arrays = trace(0)
    verdict = check(arrays | {"sampler_logps": arrays["old_logps"] + gap}, **FLAGS)
    assert ids(verdict, "bug") == found
    assert verdict.ok == (not found)


@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 1e30])
def test_junk_in_masked_positions_is_ignored(junk):
    arrays = trace(0)
    for name in ("logps", "old_logps", "ref_logps"):
        arrays[name] = arrays[name].where(arrays["completion_mask"].bool(), junk)
    assert check(arrays, **FLAGS).ok


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"group": None}, "array group"),
        ({"ref_logps": None}, "ref_logps"),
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


@pytest.mark.slow
def test_the_command_and_its_exit_statuses():
    save_file(trace(0, torch.bfloat16), "good.safetensors")
    np.savez("bad.npz", **trace(0, faults=["population std"]))
    good, bad, absent = (
        helpers.python("-m", "plaingrpo.audit", "check", name, "--beta", "0.1", "--json")
        for name in ("good.safetensors", "bad.npz", "absent.npz")
    )
    assert [done.returncode for done in (good, bad, absent)] == [0, 1, 2]
    assert json.loads(good.stdout) == {
        "ok": True,
        "stage": None,
        "causes": [],
        "explained": True,
        "findings": [],
    }
    assert json.loads(bad.stdout)["findings"][0]["id"] == "std_type=population"
    assert json.loads(bad.stdout)["stage"] == "advantages"
    assert "population" in json.loads(bad.stdout)["causes"][0]
    assert "absent.npz" in absent.stderr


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
    assert verdict.stage == (fault and "logps")
    assert [words in cause for cause in verdict.causes] == [True] * bool(fault)
    if fault == "bos":  # also when the ids themselves hold it twice, and the log-probs fit them
        arrays |= {
            "prompt_ids": [[END, END, BOS, *PROMPTS[0]], [BOS, *PROMPTS[1]]],
            "prompt_mask": [[0, 0, 1, 1, 1], [1] * 5],
        }
        assert check(arrays, model=model, temperature=0.7).stage == "prompt_ids"
