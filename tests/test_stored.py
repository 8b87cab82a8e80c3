"""What released versions wrote, kept in tests/stored/. Never regenerate it: add a folder for a new format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plaingrpo import UserError
from plaingrpo.audit import assert_matches, check, export, load_cases
from plaingrpo.audit.exporting import one_update
from plaingrpo.audit.request import FLAGS
from plaingrpo.models import load
from plaingrpo.report import write_report

import helpers
from helpers import Folder, close, run

STORED = Path(__file__).with_name("stored")
CASES = load_cases(STORED / "golden-1")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    export(folder := tmp_path_factory.mktemp("golden"))
    return folder


@pytest.mark.parametrize("pinned", CASES, ids=lambda case: case.name)
def test_our_numbers_have_not_changed(pinned, padding_idx):
    """The pinned cases' model has a pad id, whose lookup got no gradient."""
    old_logps = torch.tensor(pinned["old_logps"]) if "old_logps" in pinned else None
    today = one_update(STORED / "golden-1", pinned.flags, old_logps)
    assert today.keys() == pinned.arrays.keys()
    for name in pinned.arrays:
        assert_matches(pinned, name, today[name], tolerance=1e-10)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_golden_case_is_a_trace_that_passes(case):
    flags = {name: value for name, value in case.flags.items() if name in FLAGS}
    assert check(STORED / f"golden-1/{case.name}.safetensors", model=STORED / "golden-1/model", **flags).ok


def test_todays_cases_have_the_pinned_flags_and_are_traces_that_pass(exported):
    for case, pinned in zip(load_cases(exported), CASES, strict=True):
        assert (case.name, case.flags) == (pinned.name, pinned.flags)
        flags = {name: value for name, value in case.flags.items() if name in FLAGS}
        assert check(case.arrays, model=exported / "model", **flags).ok


def test_the_cases_tell_every_branch_apart(exported):
    assert len({case["updated.model.norm.weight"].tobytes() for case in load_cases(exported)}) == len(CASES)


def test_a_case_says_which_arrays_it_has():
    assert ["old_logps" in case for case in CASES[:2]] == [False, True]


def test_assert_matches_names_the_worst_element():
    wrong = CASES[0]["advantages"]
    wrong[5] += 1e-6
    with pytest.raises(AssertionError, match=r"on_policy: advantages\[5\] is"):
        assert_matches(CASES[0], "advantages", wrong)
    assert_matches(CASES[0], "advantages", wrong.astype("float32"))


def test_the_cases_work_without_our_code_and_are_never_overwritten(exported):
    code = "import golden, sys\n"
    code += "print(len(golden.load_cases(sys.argv[1])), {'torch', 'plaingrpo'} & {*sys.modules})"
    assert helpers.python("-c", code, exported, PYTHONPATH=str(exported)).stdout == f"{len(CASES)} set()\n"
    with pytest.raises(UserError, match="not an empty folder"):
        export(exported)


@pytest.mark.slow
def test_a_format_1_run_resumes_replays_and_reports(padding_idx):
    """It was stopped inside reused rollouts, after update 3 of 4."""
    shutil.copytree(STORED / "run-1", ".", dirs_exist_ok=True)
    expected = load_file("expected.safetensors")
    assert "Late: after 2 updates" in write_report("run").read_text("utf-8")
    close(run({"output_dir": "run", "resume": True}).weights, expected)
    assert Folder("run").series("step") == [1, 2, 3, 4]
    options = {"model": "model", "replay": "run/rollouts.jsonl", "output_dir": "again"}
    assert helpers.command("--config", "run/config.json", *helpers.flags(options)) == 0
    close(Folder("again").weights, expected)


RELEASE = STORED / "ed703c2"
RUNS = json.loads((RELEASE / "options.json").read_text("utf-8"))


@pytest.mark.parametrize("name", RUNS["runs"])
def test_we_reach_the_weights_of_ed703c2(name, padding_idx):
    if name == "images":  # older versions resize a tall picture to other pixels, under ed703c2 too
        pytest.importorskip("PIL", minversion="13")
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    run(RUNS["base"] | RUNS["runs"][name], output_dir="again")
    close(Folder("again").weights, load_file(f"expected/{name}.safetensors"), 1e-9)


def test_a_run_of_ed703c2_resumes_and_reports(padding_idx):
    """It has a warm-up, episodes and evaluation, and was stopped inside reused rollouts."""
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)
    assert "Late: after 2 updates" in write_report("run").read_text("utf-8")
    close(run({"output_dir": "run", "resume": True}).weights, load_file("expected/run.safetensors"))
    assert [record["step"] for record in Folder("run").records("train")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "name", ["6f36919-response", "6f36919-tools", "6f36919-final_answer", "ed703c2-history"]
)
def test_an_old_run_goes_on_with_the_tokens_and_answers_that_it_began_with(name, padding_idx):
    """Each has a column that a new run would read otherwise, and was stopped after update 1 of 3."""
    shutil.copytree(STORED / "readings", ".", dirs_exist_ok=True)
    shutil.copytree(RELEASE / "model", "model")
    for steps in (2, 3):  # the second resume reads what the first has stored
        resumed = run({"output_dir": name, "resume": True, "max_steps": steps})
    expected = helpers.lines(f"{name}-expected.jsonl")
    for key in ("prompt_ids", "completion_ids", "rewards", "logps"):
        helpers.assert_near([group[key] for group in resumed.rollouts], [group[key] for group in expected])


def test_a_run_of_d1d86ca_resumes_with_its_batch_and_an_edits_state(padding_idx):
    """It was stopped after update 3 of 7, inside a reused batch with tied groups."""
    shutil.copytree(STORED / "d1d86ca", ".", dirs_exist_ok=True)
    update = "        policy.update("
    helpers.write_copy(
        {update: f"        policy.updates += 1\n        record['n'] = policy.updates\n{update}"}
    )
    resumed = helpers.run_copy({"output_dir": "run", "resume": True})
    close(resumed.weights, load_file("expected.safetensors"))
    helpers.assert_near(resumed.rollouts, helpers.lines("expected.jsonl"))
    assert resumed.series("n") == [4, 5.5, 7]


def test_a_golden_run_of_d1d86ca_agrees_with_todays(exported):
    assert helpers.command("diff", STORED / "d1d86ca/golden/paper", exported / "runs/paper") == 0


def test_a_golden_run_of_d1d86ca_opens_far_from_where_it_was_written():
    shutil.copytree(STORED / "d1d86ca/golden/paper", "moved")
    assert helpers.command("export", "moved/checkpoint-20", "model") == 0
    close(load_file("model/model.safetensors"), load_file("moved/final/model.safetensors"))
    assert run({"output_dir": "moved", "resume": True, "max_steps": 21}).series("step")[-1] == 21


def test_a_moved_golden_run_starts_again_from_its_config():
    shutil.copytree(STORED / "d1d86ca/golden/paper", "moved")
    assert helpers.command("--config", "moved/config.json", "--output_dir", "again", "--save_steps", 20) == 0
    close(Folder("again").weights, Folder("moved").weights, 1e-11)


def test_a_moved_golden_adapter_finds_its_base(exported):
    shutil.copytree(exported / "runs/episodes", "moved")
    for adapter in ("moved/adapter", "moved/start/adapter"):
        path = Path(adapter, "adapter_config.json")
        path.write_text(path.read_text("utf-8").replace(json.dumps(str(exported))[1:-1], "/gone"), "utf-8")
        assert load(adapter).chat.source.base[0] == str(Path("moved/start").absolute())
