"""`lab.compare`, on runs that only pretend to train. tests/slow/test_labs.py has real ones."""

import csv
import html
import json
import os
import runpy
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest
import torch

from plaingrpo import UserError
from plaingrpo.console import warn
from plaingrpo.lab import compare, comparing, runs, watching

from helpers import python

SCRIPT = """
import os
from pathlib import Path
from plaingrpo import UserError
from plaingrpo.lab import compare

ARMS = {arms!r}

def run(seed, output_dir, disable_tqdm, gain=1):
    with open("made.txt", "a") as file:
        print(gain, seed, file=file)
    Path(output_dir).mkdir()
    if Path(f"fail{{seed}}").exists():
        raise UserError("this run fails")
    for step in range(300):
        yield {{"step": step, "reward": {scale} * gain * seed**2 * step / 299, "pid": os.getpid()}}

if __name__ == "__main__":
    compare(run, ARMS, {metrics!r})
"""
ARMS = {"plain": {}, "double": {"gain": 2}}


def write_lab(arms=ARMS, scale=1, metrics=None):
    Path("made.txt").write_text("", "utf-8")
    Path("lab.py").write_text(
        SCRIPT.format(arms=arms, scale=scale, metrics=metrics or {"reward": "Reward"}), "utf-8"
    )


@pytest.fixture
def pools(monkeypatch):
    """The size of each pool. Threads stand in for its processes, which would each import torch."""
    sizes = []

    def pool(size, *_):
        sizes.append(size)
        return ThreadPoolExecutor(1)

    monkeypatch.setattr(runs, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(watching, "inputs", lambda own: {})  # only a worker listens for what it opens
    return sizes


@pytest.fixture
def lab(pools, monkeypatch):
    """Runs the script, and returns the (gain, seed) of each run that it made."""

    def command(flags, draws=False, **changes):
        monkeypatch.setattr(comparing, "find_spec", lambda name: draws)
        monkeypatch.setattr("plaingrpo.report.charts.picture", lambda *_: b"")
        write_lab(**changes)
        monkeypatch.setattr(sys, "argv", ["lab.py", *flags.split()])
        runpy.run_path("lab.py", run_name="__main__")
        return [tuple(map(int, line.split())) for line in Path("made.txt").read_text("utf-8").splitlines()]

    return command


def table():
    with open("runs/lab/table.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


def test_the_table_has_each_arms_last_value_and_its_paired_difference(lab, capsys):
    lab("--seeds 1 2 4", arms=ARMS | {"none": {"gain": 0}})
    std = statistics.stdev([1, 4, 16])
    assert table() == [
        ["arm", "seeds", "Reward mean", "Reward std", "Reward difference", "Reward difference std"],
        ["start", 3, 0, 0, "", ""],
        ["plain", 3, 7, std, "", ""],
        ["double", 3, 14, 2 * std, 7, std],
        ["none", 3, 0, 0, -7, std],
    ]
    assert f"double   +7.000 ± {std:.3f}" in capsys.readouterr().out


def test_only_new_seeds_and_changed_code_are_run(lab, capsys):
    assert lab("--seeds 1") == [(1, 1), (2, 1)]
    first = table()
    assert lab("--seeds 1") == []
    assert table() == first
    assert "Skipping 2 finished runs" in capsys.readouterr().out
    assert lab("--seeds 1 2") == [(1, 2), (2, 2)]
    assert lab("--seeds 1", arms=ARMS | {"double": {"gain": 4}}) == [(1, 1), (4, 1)]
    assert lab("--seeds 1", scale=10) == [(1, 1), (2, 1)]
    assert table()[2][2] == 10
    assert lab("--seeds 1 --output_dir other") == [(1, 1), (2, 1)]


def test_a_run_that_was_cut_short_is_made_again_and_its_files_are_kept(lab, capsys):
    Path("fail2").touch()
    with pytest.raises(SystemExit, match="2"):
        lab("--seeds 1 2", arms={"plain": {}})
    assert "error: this run fails" in capsys.readouterr().err
    Path("fail2").unlink()
    assert lab("--seeds 1 2", arms={"plain": {}}) == [(1, 2)]
    assert len(list(Path("runs/lab/unfinished").iterdir())) == 1


def test_jobs_are_one_on_a_cuda_card_unless_they_are_given(lab, pools, monkeypatch, capsys):
    monkeypatch.setattr(os, "cpu_count", lambda: 3)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    lab("--output_dir mac")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    lab("--output_dir gpu")
    lab("--output_dir given --jobs 2")
    assert pools == [3, 1, 2]
    with pytest.raises(SystemExit, match="2"):
        lab("--jobs 0")
    assert "one job" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Glyph")
def test_text_stays_text_in_a_spreadsheet_and_in_the_picture(lab):
    risky = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "＝a", "0.10", "1/2", "TRUE", "Mar 1", "../up"]
    plain = ['a,"b";=c\n', "β $x^$", "_hidden", "mario"]
    arms = {label: {} for label in risky + plain}
    lab("--seeds 1", draws=True, arms=arms, metrics={"reward": "=HYPERLINK(1)"})
    header, _start, *lines = table()
    assert header[2] == "'=HYPERLINK(1) mean"
    assert [line[0] for line in lines] == [f"'{label}" for label in risky] + plain
    assert len(list(Path("runs/lab").glob("*-seed1"))) == len(lines)
    picture = Path("runs/lab/picture.svg").read_text("utf-8")
    assert "β $x^$" in picture
    assert "_hidden" in picture


def test_a_file_that_changes_between_two_runs_stops_the_comparison(lab, monkeypatch, capsys):
    def edits_between_runs(own):
        inputs = {"data.csv": watching.state_of("data.csv")}
        Path("data.csv").write_text(Path("made.txt").read_text("utf-8"), "utf-8")
        return inputs

    Path("data.csv").write_text("first", "utf-8")
    monkeypatch.setattr(watching, "inputs", edits_between_runs)
    with pytest.raises(SystemExit, match="2"):
        lab("--seeds 1")
    assert "data.csv has changed" in capsys.readouterr().err


@pytest.fixture
def cell(monkeypatch):
    """As in Jupyter: `__main__` has no file, and the flags are the kernel's."""
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    monkeypatch.setattr(comparing, "find_spec", lambda name: None)
    monkeypatch.setattr("plaingrpo.report.charts.picture", lambda *_: b"")


def test_a_cell_runs_its_own_functions_afresh_and_shows_notes_and_the_arms_names(cell, capsys):
    def run(seed, gain, **_):
        warn("every group ties")
        yield {"step": 1, "reward": gain() * seed * scale}

    arms = {"<first>": {"gain": lambda: 1}, "second": {"gain": lambda: 2}}
    for scale in (1, 10):
        done = compare(run, arms, {"reward": "Reward"}, seeds=[1, 2], output_dir="out")
        assert done.records["second"][1] == [{"step": 1, "reward": 4 * scale}]
        assert capsys.readouterr().out.count("Note: in second, every group ties") == 1
    page = html.unescape(done._repr_html_())
    for words in ("&lt;first&gt;", "30.000 ± 14.142", "every group ties"):
        assert words in page


def test_a_mistake_in_a_cell_does_not_end_the_kernel(cell):
    with pytest.raises(UserError, match="one seed"):
        compare(dict, ARMS, {"reward": "Reward"}, seeds=[])


READS = """
import glob
TOP = Path("top.txt").read_text()

def reading(**options):
    import mine
    for name in glob.glob("data/*.csv"):
        Path(name).read_text()
    return run(**options)
"""


@pytest.mark.slow
def test_runs_have_processes_of_their_own_and_are_made_again_when_what_they_read_changes():
    def made(files):
        write_lab()
        script = Path("lab.py").read_text("utf-8").replace("ARMS = ", f"{READS}\nARMS = ")
        for name, text in (files | {"lab.py": script.replace("compare(run", "compare(reading")}).items():
            Path(name).write_text(text, "utf-8")
        done = python("lab.py", "--seeds", "1", "--jobs", "1")
        assert done.returncode == 0, done.stderr
        return len(Path("made.txt").read_text("utf-8").splitlines())

    Path("data").mkdir()
    start = {"mine.py": "x = 1", "top.txt": "a", "data/a.csv": "a"}
    assert made(start) == 2
    assert made(start | {"unread.csv": ""}) == 0
    for change in ({"mine.py": "x = 22"}, {"top.txt": "b"}, {"data/a.csv": "b"}, {"data/b.csv": "new"}):
        assert made(change) == 2, change
    pids = {
        json.loads(file.read_text("utf-8"))["records"][0]["pid"]
        for file in Path("runs").glob("*/*/outcome.json")
    }
    assert len(pids) == 1
    assert os.getpid() not in pids
