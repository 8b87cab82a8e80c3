"""TRL's scorecard, through the adapter in examples/, and with faults planted in it."""

import runpy
from functools import partial

import faulty_trl
import pytest

from plaingrpo.audit import scorecard
from plaingrpo.audit.card.card import Card

from helpers import ROOT

train = runpy.run_path(ROOT / "examples/trl_scorecard.py")["train"]


def test_trl_has_one_finding_which_is_the_dropout_of_a_models_config():
    card = scorecard(train, loss_type="dapo", accept=["logps=dropout"])
    assert card.ok, card
    assert [finding.id for finding in card.findings] == ["logps=dropout"]
    assert not card.skipped
    assert "not checked" not in str(card)


def test_dropout_in_the_sampler_is_not_taken_for_a_temperature():
    card = Card(partial(train, seed=119), "qwen2", loss_type="dapo")  # whose draws look like that
    assert {finding.id for finding in card.failures("dropout")} == {"logps=dropout"}


@pytest.mark.parametrize(
    ("fault", "scenario", "name"),
    [
        ("TrainModeAfterGenerate", "evaluation", "logs=mode"),
        ("PackedLeak", "plain", "logps=leakage"),
        ("MicroBatchDivisor", "micro-batches of 1", "objective=accumulation"),
        ("NoAccumulationDivisor", "micro-batches of 5", "objective=accumulation"),
        ("DummyRows", "plain", "factor"),
        ("StaleSampler", "a large batch", "sampler=stale"),
        ("NoTemperature", "temperature", "logps=no_temperature"),
        ("PromptMaskByValue", "EOS in a prompt", "logps=masked_by_value"),
        ("AttendsLeftPadding", "plain", "logps=padding"),
        ("DropsEos", "pad is EOS", "mask=drops_last"),
        ("NoneIsZero", "unscored completions", "unscored=0"),
        ("ResumeLosesAdam", "resume", "optimizer=state"),
    ],
)
def test_a_planted_fault_is_named(fault, scenario, name):
    card = Card(partial(train, trainer_class=getattr(faulty_trl, fault)))
    assert name in [finding.id for finding in card.failures(scenario)], card


def test_a_pack_whose_sequences_are_kept_apart_passes():
    card = Card(partial(train, trainer_class=faulty_trl.Packed))
    card.run("plain")
    assert card.ok, card
