"""The audit kit on code as students write it, and on trainers that drop tied groups."""

import pytest
import torch

from plaingrpo import UserError
from plaingrpo.audit import check, probe

import helpers
import planted


def ids(verdict, kind=None):
    return {finding.id for finding in verdict.findings if kind in (None, finding.kind)}


def ppo(t, ratio=None):
    ratio = (t["logps"] - t["old_logps"]).exp() if ratio is None else ratio
    A = t["advantages"][:, None]
    return -torch.minimum(ratio * A, ratio.clamp(0.8, 1.2) * A)


def token_mean(terms, t):
    return (terms * t["completion_mask"]).sum() / t["completion_mask"].sum()


def normalised(t, divisor):
    R = t["rewards"].view(-1, 8)
    mean = R.cumsum(1)[:, -1:] / 8 + 6e-8 * (R[:, :1] == 0.7)  # as a float32 sum of eight 0.7s may round
    return ((R - mean) / divisor(R.mean(1, keepdim=True), R.std(1, keepdim=True))).flatten()


def in_micro_batches(t, terms=ppo):
    """Calls backward on each of four, and returns their losses."""
    losses = []
    for part in torch.arange(64).chunk(4):
        micro = {name: x[part] for name, x in t.items()}
        losses.append((terms(micro) * micro["completion_mask"]).sum() / t["completion_mask"].sum())
        losses[-1].backward()
    return losses


@pytest.mark.parametrize(
    "returned",
    [
        lambda losses: {"loss": sum(losses)},
        lambda losses: {"loss": sum(losses).detach()},
        lambda losses: {"loss": sum(loss.item() for loss in losses)},
        lambda losses: {},
        lambda losses: None,
    ],
    ids=["attached", "detached", "float", "empty", "None"],
)
def test_a_step_may_call_backward_itself(returned):
    verdict = probe(lambda t: returned(in_micro_batches(t)))
    assert verdict.ok, verdict
    assert "logps_grad: agrees" in verdict.details, verdict


def test_a_step_that_calls_backward_still_shows_its_bug():
    def no_minimum(t):
        return -(t["logps"] - t["old_logps"]).exp().clamp(0.8, 1.2) * t["advantages"][:, None]

    verdict = probe(lambda t: {"loss": sum(in_micro_batches(t, no_minimum)).detach()})
    assert ids(verdict) == {"policy=no_minimum"}
    only_last = probe(lambda t: {"loss": in_micro_batches(t)[-1].detach()})
    assert not ids(only_last, "bug")
    assert "micro-batches" in str(only_last)


def test_a_loss_that_nothing_differentiates_is_still_wrong():
    assert "detached" in str(probe(lambda t: {"loss": token_mean(ppo(t), t).detach()}))
    with pytest.raises(UserError, match="must be a tensor"):
        probe(lambda t: {"loss": token_mean(ppo(t), t).item()})


def reinforce(t):
    return -t["advantages"][:, None] * t["logps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [lambda t: {"loss": token_mean(reinforce(t), t)}, lambda t: token_mean(reinforce(t), t).backward()],
    ids=["with its loss", "by its gradient alone"],
)
def test_plain_reinforce_is_a_convention_with_a_warning(step):
    verdict = probe(step)
    assert ids(verdict) == ids(verdict, "convention") == {"policy=reinforce"}
    assert any("fresh samples" in warning for warning in verdict.warnings)


def test_a_ratio_of_one_is_still_a_bug_and_shows_no_clip():
    verdict = probe(lambda t: {"loss": token_mean(ppo(t, (t["logps"] - t["logps"].detach()).exp()), t)})
    assert ids(verdict) == ids(verdict, "bug") == {"ratio=ignored"}
    assert "clip(" not in str(verdict)


@pytest.mark.parametrize("result", ["advantages", "loss"])
def test_rounding_in_a_tied_group_is_a_warning_with_the_fix(result):
    def step(t):
        A = normalised(t, lambda mean, std: std + 1e-6)
        return {result: A if result == "advantages" else token_mean(ppo(t | {"advantages": A}), t)}

    verdict = probe(step, std_epsilon=1e-6)
    assert verdict.ok
    assert not verdict.findings
    assert any("rewards of 0.7" in text for text in verdict.warnings)


@pytest.mark.parametrize("result", ["advantages", "loss"])
def test_no_epsilon_is_a_bug_that_names_the_tied_group(result):
    def step(t):
        A = normalised(t, lambda mean, std: std)
        return {result: A if result == "advantages" else token_mean(ppo(t | {"advantages": A}), t)}

    verdict = probe(step)
    assert verdict.stage == result
    assert verdict.explained
    assert ids(verdict, "bug") == {"tied_groups=nan"}
    assert "completion 56" in verdict.findings[0].text
    assert "epsilon" in verdict.findings[0].text
    assert f"{result}: agrees" not in probe(step, std_epsilon=0).details


@pytest.mark.parametrize("tie", [0.0, 0.7])
def test_a_step_that_raises_on_a_tied_group_has_a_bug(tie):
    def step(t):
        if (t["rewards"].view(-1, 8) == tie).all(1).any():
            raise ZeroDivisionError("no spread")
        return {"advantages": planted.step(t)["advantages"]}

    verdict = probe(step)
    assert not verdict.ok
    assert ids(verdict, "bug") == {"result=error"}
    assert "no spread" in str(verdict)


def test_a_step_that_punishes_an_all_wrong_group_does_not_pass():
    def step(t):
        is_all_wrong = (t["rewards"].view(-1, 8) == 0).all(1).repeat_interleave(8)
        return {"advantages": planted.step(t)["advantages"].masked_fill(is_all_wrong, -1)}

    assert not probe(step).ok


@pytest.mark.parametrize("result", ["advantages", "loss"])
@pytest.mark.parametrize(("made_up", "found"), [(0, {"unscored=0"}), (1, {"unscored=1"}), (-1, set())])
def test_a_step_that_makes_up_a_missing_reward_does_not_pass(made_up, found, result):
    verdict = probe(
        lambda t: {result: planted.step(t | {"rewards": t["rewards"].nan_to_num(made_up)}, beta=0)[result]}
    )
    assert not verdict.ok
    assert ids(verdict, "bug") == found


@pytest.mark.parametrize("mend", [lambda A: A, torch.nan_to_num], ids=["NaN", "0"])
def test_a_step_that_knows_no_missing_reward_passes_with_a_warning(mend):
    verdict = probe(lambda t: {"advantages": mend(normalised(t, lambda mean, std: std + 1e-4))})
    assert verdict.ok
    assert "unscored" in str(verdict)


def test_the_probe_sees_a_gradient_on_padding_that_leaves_the_loss_alone():
    def step(t):
        leak = (t["logps"] - t["logps"].detach()) * (1 - t["completion_mask"])
        return {"loss": token_mean(ppo(t), t) + leak.mean()}

    assert ids(probe(step)) == {"logps_grad=padding"}


def test_a_weight_that_follows_other_completions_fails():
    def step(t):
        weight = 1 + (t["logps"].mean() - t["old_logps"].mean()).detach()
        return {"loss": weight * token_mean(ppo(t), t)}

    assert not probe(step).ok


def test_a_recorded_nan_is_named_in_a_tied_group_and_refused_elsewhere():
    arrays = {"rewards": [1, 0, 1, 1], "group": [0, 0, 1, 1], "completion_mask": [[1]] * 4}
    arrays["logps"] = [[-1.0]] * 4
    nan = float("nan")
    verdict = check(arrays | {"advantages": [0.7, -0.7, nan, nan], "loss": nan}, accept=["tied_groups=nan"])
    assert not verdict.ok
    assert ids(verdict, "bug") == {"tied_groups=nan"}
    assert "completion 2" in str(verdict)
    with pytest.raises(UserError, match=r"advantages\[0\] is NaN"):
        check(arrays | {"advantages": [nan, -0.7, nan, nan]})


def test_any_other_nan_is_a_finding():
    verdict = probe(lambda t: {"loss": token_mean(t["logps"].log(), t)})
    assert not verdict.ok
    assert ids(verdict, "bug") == {"result=nan"}


def test_no_stage_both_agrees_and_differs():
    def step(t):
        alone = torch.bincount(t["group"])[t["group"]] == 1
        return {"advantages": planted.step(t)["advantages"].masked_fill(alone, torch.nan)}

    verdict = probe(step)
    assert ids(verdict) == {"lone_group=nan"}
    assert "agrees" not in str(verdict)


RATIOS = {
    "quotient": lambda new, old: new / old,
    "exp_of_quotient": lambda new, old: (new / old).exp(),
    "no_exp": lambda new, old: new - old,
    "difference": lambda new, old: new.exp() - old.exp(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RATIOS)
def test_a_miswritten_ratio_is_named(name):
    verdict = probe(lambda t: {"loss": token_mean(ppo(t, RATIOS[name](t["logps"], t["old_logps"])), t)})
    assert verdict.explained, verdict
    assert ids(verdict) == ids(verdict, "bug") == {f"ratio={name}"}, verdict


@pytest.mark.slow
@pytest.mark.parametrize("name", ["quotient", "no_exp"])
def test_a_miswritten_ratio_that_multiplies_the_kl_too_is_one_bug(name):
    def step(t):
        ratio = RATIOS[name](t["logps"], t["old_logps"])
        u = t["ref_logps"] - t["logps"]
        return {"loss": token_mean(ppo(t, ratio) + 0.04 * ratio * (u.exp() - u - 1), t)}

    verdict = probe(step, beta=0.04)
    assert verdict.explained
    assert ids(verdict) == {f"ratio={name}"}


@pytest.mark.parametrize("name", ["quotient", "no_exp"])
def test_the_same_slips_in_the_kl_are_named(name):
    def step(t):
        x = RATIOS[name](t["ref_logps"], t["logps"])
        return {"loss": token_mean(ppo(t) + 0.04 * (x - (x.log() if name == "quotient" else x) - 1), t)}

    verdict = probe(step, beta=0.04, use_bias_correction_kl=False)
    assert verdict.explained
    assert ids(verdict) == {f"kl_term={name}"}


@pytest.mark.slow
def test_a_fit_that_is_far_off_is_not_shown():
    verdict = probe(lambda t: {"loss": token_mean(ppo(t) * (7 * t["old_logps"]).sin(), t)})
    assert not verdict.explained
    assert not verdict.findings


DIVISORS = {
    "normalizer=padded": lambda mask: mask.numel(),
    "normalizer=longest": lambda mask: len(mask) * mask.sum(1).max(),
    "normalizer=constant": lambda mask: len(mask) * 24,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIVISORS)
def test_the_padded_width_is_told_from_a_constant(name):
    def step(t):
        return {"loss": (ppo(t) * t["completion_mask"]).sum() / DIVISORS[name](t["completion_mask"])}

    verdict = probe(step)
    is_dr_grpo = name == "normalizer=constant"
    assert ids(verdict, "convention" if is_dr_grpo else "bug") == {name}
    assert len(verdict.causes) == 1
    assert probe(step, loss_type="dr_grpo", max_completion_length=24).ok == is_dr_grpo


def test_a_mean_over_padding_is_named_under_accumulation_too():
    verdict = probe(lambda t: {"loss": (ppo(t) * t["completion_mask"]).mean() / 4})
    assert ids(verdict, "bug") == {"normalizer=padded", "factor"}


def test_a_step_that_takes_one_width_only_is_probed_with_a_warning():
    verdict = probe(lambda t: {"loss": token_mean(ppo(t).view(64, 24), t)})
    assert verdict.ok
    assert any("padded width" in text for text in verdict.warnings)


@pytest.mark.parametrize(
    "divisor",
    [lambda mean, std: mean + 1e-4, lambda mean, std: mean.abs() + 1e-6, lambda mean, std: mean.clamp(1e-8)],
    ids=["plus", "abs", "clamp"],
)
def test_dividing_by_the_mean_is_maxrl(divisor):
    verdict = probe(lambda t: {"advantages": normalised(t, divisor)})
    assert verdict.explained
    assert not ids(verdict, "bug")
    assert "scaling=mean" in ids(verdict, "convention")
    assert "MaxRL" in str(verdict)


def test_maxrl_without_an_epsilon_fails_on_a_group_of_zeros():
    verdict = probe(lambda t: {"advantages": normalised(t, lambda mean, std: mean)})
    assert ids(verdict, "bug") == {"tied_groups=nan"}
    assert "all rewards equal 0" in str(verdict)


@pytest.mark.slow
def test_the_sample_trace_has_one_bug_and_one_convention():
    assert helpers.python("-m", "plaingrpo.audit", "sample", "step.safetensors").returncode == 0
    verdict = check("step.safetensors")
    assert [finding.id for finding in verdict.findings] == ["policy=no_minimum", "normalizer=sequence"]
    assert verdict.explained
    assert not verdict.warnings


# ---------------------------------------------------------------------------- presets


def test_an_audit_under_verl_names_the_later_preset():
    beta, faults = planted.TRAINERS["verl_0_9"]
    verdict = check(planted.trace(1, faults=faults, beta=beta), like="verl", per_device_train_batch_size=4)
    assert ids(verdict) == {"normalizer=token"}
    assert "--like verl_0_9" in str(verdict)


def around_the_filter(like):
    """One step with two tied groups: counted by the loss, left out of it, and left out of the trace."""
    beta, faults = planted.TRAINERS[like]
    given = planted.trace(1, torch.float64, faults, beta)
    kept = given["group"] >= 2
    given = {name: x for name, x in given.items() if name not in ("advantages", "loss", "logps_grad")}
    given["rewards"] = given["rewards"].where(kept, 1.0)

    def recorded(t, mask):
        logps = t["logps"].clone().requires_grad_()
        results = planted.step(t | {"logps": logps, "completion_mask": mask}, faults, beta)
        return t | results | {"logps_grad": torch.autograd.grad(results["loss"], logps)[0]}

    after = {name: x[kept] for name, x in given.items()}
    return (
        recorded(given, given["completion_mask"]),
        recorded(given, given["completion_mask"] * kept[:, None]),
        recorded(after, after["completion_mask"]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("like", ["open_instruct", "prime_rl"])
def test_a_preset_that_drops_ties_passes_a_trace_from_either_side_of_the_filter(like):
    traces = around_the_filter(like)
    verdicts = [check(arrays, like=like) for arrays in traces]
    assert [(verdict.ok, verdict.findings) for verdict in verdicts] == [(True, [])] * 3
    assert ["without that filter" in str(verdict) for verdict in verdicts] == [True, False, False]
    counted, dropped, _ = traces
    assert ids(check(counted, like=like, drop_tied_groups=True)) == {"drop_tied_groups=false"}
    named = check(dropped, like=like, drop_tied_groups=False)
    assert ids(named) == ids(named, "convention") == {"drop_tied_groups=true"}


def without_zero_advantages(t):
    mask = t["completion_mask"] * (t["advantages"] != 0)[:, None]
    return {"loss": (ppo(t) * mask).sum() / mask.sum()}


def test_leaving_out_an_unscored_completion_is_more_than_dropping_tied_groups():
    assert not probe(without_zero_advantages, drop_tied_groups=True).ok
    assert probe(without_zero_advantages, accept=["normalizer=untied"]).ok


def test_of_causes_that_fit_equally_an_accepted_one_passes():
    def step(t):
        if t["rewards"].isnan().any():  # an unscored completion would tell the two causes apart
            raise NotImplementedError
        return without_zero_advantages(t)

    assert ids(probe(step)) == {"drop_tied_groups=true"}
    assert probe(step, accept=["normalizer=untied"]).ok
    assert probe(step, drop_tied_groups=True).ok
