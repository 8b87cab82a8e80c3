"""The scorecard passes clean trainers, names planted faults, and never passes what it did not check."""

from dataclasses import replace
from functools import partial

import faulty
import pytest
from carded import four_files, package

import model
from plaingrpo import UserError
from plaingrpo.audit import scorecard, scorecard_tests
from plaingrpo.audit.card.card import Card
from plaingrpo.audit.card.scenarios import SCENARIOS

slow = pytest.mark.slow


def card_of(train, *scenarios, **options):
    """A card of a few scenarios, and of the plain one."""
    card = Card(train, **options)
    for name in ["plain", *scenarios]:
        card.run(name)
    return card


def ids(card):
    return [finding.id for finding in card.findings]


def refuses(job):
    raise NotImplementedError("not today")


@slow
def test_our_train_passes_every_scenario():
    card = scorecard(package, loss_type="dapo")
    assert card.ok, card
    assert str(card).splitlines() == [f"{name:22}passes" for name in SCENARIOS]


@slow
def test_the_four_files_pass_every_scenario_but_the_resume_that_they_lack():
    card = scorecard(four_files, architecture="qwen2", loss_type="dapo")
    assert card.ok, card
    assert list(card.skipped) == ["resume"]


def test_the_four_files_pass_with_reuse_and_the_card_says_that_it_saw_no_logs():
    card = card_of(four_files, "reuse with KL")
    assert card.ok, card
    assert not card.findings
    assert "logs were not checked" in str(card)


@slow
@pytest.mark.parametrize(("seed", "scenario"), [(13, "empty completions"), (31, "a large batch")])
def test_a_policy_that_repeats_itself_raises_no_alarm(seed, scenario):
    """On these seeds many tokens have nearly one context, so least squares cannot tell them apart."""
    card = card_of(partial(four_files, seed=seed), scenario, architecture="qwen2")
    assert card.ok, card


def test_any_optimizer_will_do():
    card = card_of(partial(four_files, policy=faulty.NestsItsStep))
    assert card.ok, card


def test_a_convention_passes_and_is_printed_as_a_flag():
    card = card_of(partial(package, loss_type="grpo"))
    assert card.ok, card
    assert "as flags: --loss_type grpo" in str(card)


@slow
@pytest.mark.parametrize(("pin", "is_ok"), [("paper", True), ("dapo", False)])
def test_a_preset_pins_the_conventions(pin, is_ok):
    card = card_of(partial(package, like="paper"), like=pin)
    assert card.ok == is_ok, card


@slow
@pytest.mark.parametrize(
    ("options", "scenario", "flags"),
    [
        ({"like": "dr_grpo"}, "tied groups", "--scale_rewards none --loss_type dr_grpo"),
        ({"std_type": "population", "std_epsilon": 1e-6}, "small rewards", "population --std_epsilon 1e-06"),
        ({"drop_tied_groups": True}, "tied groups", "--drop_tied_groups"),
        ({"mask_truncated_completions": True}, "cut-off completions", "--mask_truncated_completions true"),
        ({"like": "paper"}, "reuse with KL", "--use_bias_correction_kl false --loss_type grpo"),
    ],
)
def test_conventions_add_up_over_the_scenarios(options, scenario, flags):
    card = card_of(partial(package, **options), scenario)
    assert card.ok, card
    assert flags in str(card)


@slow
@pytest.mark.parametrize(("flags", "is_ok"), [({}, False), ({"loss_type": "bnpo"}, True)])
def test_a_mean_of_micro_batch_means_fails_unless_it_is_pinned(flags, is_ok):
    card = card_of(partial(package, loss_type="bnpo"), "micro-batches of 1", "micro-batches of 5", **flags)
    assert card.ok == is_ok, card


def test_a_clipped_gradient_is_no_fault_but_cannot_show_its_length():
    card = card_of(partial(four_files, max_grad_norm=0.1))
    assert not card.findings
    assert not card.ok


def test_a_scenario_that_scores_more_than_it_trains_on_is_skipped():
    card = card_of(partial(package, like="dapo"), "tied groups")
    assert list(card.skipped) == ["tied groups"]


@pytest.mark.parametrize(
    ("fault", "scenario", "name"),
    [
        pytest.param(faulty.DividesByWidth, "plain", "normalizer=width", marks=slow),
        pytest.param(faulty.OneRatio, "plain", "ratio=product", marks=slow),
        (faulty.OptimizesACopy, "plain", "gradient=none"),
        pytest.param(faulty.GroupsByPosition, "plain", "grouping=runs", marks=slow),
        pytest.param(faulty.MixesUpTheCache, "a large batch", "sampler=context", marks=slow),
        pytest.param(faulty.RoundsTies, "a tie that rounds", "tied_groups=rounded", marks=slow),
        (faulty.SeedsAGroupAlike, "plain", "sampler=identical"),
        pytest.param(faulty.HasAnotherReference, "reuse with KL", "objective=reference", marks=slow),
        pytest.param(faulty.InventsEos, "cut-off completions", "logps=invented_eos", marks=slow),
        (faulty.ScoresUnshifted, "plain", "logps=unshifted"),
        (faulty.HidesTopP, "plain", "sampler=truncated"),
        (faulty.HidesMinP, "a large batch", "sampler=truncated"),
        (faulty.DecaysTheRate, "plain", "optimizer=rate"),
        pytest.param(faulty.KeepsTheGradient, "plain", "logps=unnamed", marks=slow),
        (faulty.FreezesTheEmbedding, "plain", "gradient=partial"),
        pytest.param(faulty.IgnoresBeta, "reuse with KL", "beta", marks=slow),
    ],
)
def test_a_planted_fault_fails_under_its_name(fault, scenario, name):
    card = card_of(partial(four_files, policy=fault, max_grad_norm=0), scenario, loss_type="dapo")
    assert not card.ok
    assert name in ids(card), card


@pytest.mark.parametrize(
    ("train", "name"),
    [
        (lambda job: None, "loop=counts"),
        (partial(four_files, max_steps=2), "loop=counts"),
        (lambda job: 1 / 0, "loop=raises"),
        (lambda job: four_files(replace(job, prompts=job.prompts[:3])), "data=repeated"),
        (lambda job: four_files(job) or [{"reward": 0.5}], "logs=rewards"),
    ],
)
def test_a_run_that_is_not_the_jobs_fails(train, name):
    card = card_of(train)
    assert not card.ok
    assert ids(card) == [name]


def test_weights_in_another_precision_are_refused(monkeypatch):
    load = model.load
    monkeypatch.setattr(model, "load", lambda folder: load(folder).bfloat16())
    assert "in float32" in str(card_of(four_files))


def test_an_accepted_finding_passes_and_is_still_shown():
    card = card_of(partial(four_files, policy=faulty.DecaysTheRate), accept=["optimizer=rate"])
    assert card.ok
    assert "accepted bug [optimizer=rate]" in str(card)


def test_a_card_on_which_nothing_ran_does_not_pass():
    card = scorecard(refuses)
    assert not card.ok
    assert str(card).count("skipped  not today") == len(SCENARIOS)
    with pytest.raises(pytest.fail.Exception, match="cannot pass"):
        scorecard_tests(refuses)("resume")


def test_an_adapter_that_ignores_a_part_of_the_job_is_not_credited_with_it():
    def careless(job):
        four_files(replace(job, resume_after=None, eval_prompts=[]))

    assert list(card_of(careless, "evaluation", "resume").skipped) == ["evaluation", "resume"]


def test_pytest_gets_a_case_for_each_scenario():
    test = scorecard_tests(lambda job: 1 / 0 if job.eval_prompts else four_files(job))
    [mark] = test.pytestmark
    assert list(mark.args[1]) == list(SCENARIOS)
    test("plain")
    with pytest.raises(pytest.skip.Exception, match="no checkpoint"):
        test("resume")
    with pytest.raises(pytest.fail.Exception, match="ZeroDivisionError"):
        test("evaluation")


@pytest.mark.parametrize("options", [{"architecture": "gpt2"}, {"los_type": "grpo"}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(UserError, match=r"gpt2|los_type"):
        scorecard(four_files, **options)
