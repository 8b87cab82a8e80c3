"""A run does not depend on the day."""

import json
import os
from datetime import date, datetime
from pathlib import Path

import pytest

from plaingrpo.chat import chat
from plaingrpo.tasks import opening

import helpers
from helpers import run, write_rows


@pytest.fixture
def today(monkeypatch):
    def set_day(day):
        fake = type("Fake", (date,), {"today": staticmethod(lambda: date(2025, 3, day))})
        monkeypatch.setattr(chat, "date", fake)

    return set_day


@pytest.fixture
def dated(base):
    model = helpers.write_model("dated", template="{{ strftime_now('%d') }} " + helpers.TEMPLATE)
    rows = write_rows("rows.jsonl", [{"question": f"Add {n:02}, 01 and 02"} for n in range(20)])
    return base | {"model": model, "train_file": rows, "eval_holdout": 4, "lr_scheduler_type": "constant"}


def held_out(done):
    return [line["prompt"][2:] for line in done.rollouts if line["mode"] == "eval" and line["step"] == 0]


def test_the_date_stays_with_the_run_and_does_not_choose_the_held_out_rows(dated, today):
    today(5)
    whole = run(dated, max_steps=4, eval_steps=2)
    run(dated, max_steps=2, eval_steps=2, output_dir="out")
    today(6)
    run({"output_dir": "out", "resume": True, "max_steps": 4}).assert_identical(whole)
    later = run(dated, max_steps=0)
    assert later.rollouts[0]["prompt"].startswith("06 ")
    assert held_out(later) == held_out(whole)


def test_a_run_that_stored_no_date_keeps_its_prompts_and_its_held_out_rows(dated, today, monkeypatch):
    today(5)
    with monkeypatch.context() as patch:  # such runs held rows out by their ids
        patch.setattr(opening, "hold_out", lambda *args, real=opening.hold_out: real(*args[:3], False))
        whole = run(dated, max_steps=6, eval_steps=2)
        run(dated, max_steps=2, eval_steps=2, output_dir="out")
    config = json.loads((path := Path("out/config.json")).read_text("utf-8"))
    del config["chat_template_date"]
    config["inputs"]["reading"] = 2
    path.write_text(json.dumps(config), "utf-8")
    noon = datetime(2025, 3, 5, 12).timestamp()
    os.utime(path, (noon, noon))
    today(20)
    assert held_out(run(dated, max_steps=0)) != held_out(whole)
    run({"output_dir": "out", "resume": True, "max_steps": 4})
    run({"output_dir": "out", "resume": True, "max_steps": 6}).assert_identical(whole)
