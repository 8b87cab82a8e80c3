"""The grader passes what is right however it is written, and names what is wrong."""

import ast
import copy
import csv
import json
import re
import runpy
import textwrap
from pathlib import Path
from statistics import mean

import pytest

from helpers import ROOT, python
from students import RIGHT, WRONG

EXERCISES = ROOT / "exercises"
SOLUTION = (ROOT / "examples/minimal.py").read_text("utf-8")
BUILD = runpy.run_path(EXERCISES / "teachers/build.py")
BUGS = {"bug_1": "advantages", "bug_2": "log_probs", "bug_3": "grpo_loss"}


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(EXERCISES)
    return runpy.run_path(EXERCISES / "check.py")


@pytest.fixture
def grade(check):
    def grade(source, part):
        file = Path("mine.py")
        file.write_text(source, "utf-8")
        return check["grade"](getattr(check["graders"], part), check["read"](file))

    return grade


def with_bodies(source, **bodies):
    """The functions keep their signatures and docstrings."""
    lines = source.splitlines()
    for function in reversed(ast.parse(source).body):
        if getattr(function, "name", None) in bodies:
            body = textwrap.indent(textwrap.dedent(bodies[function.name]).strip(), "    ")
            lines[function.body[0].end_lineno : function.end_lineno] = [body]
    return "\n".join(lines) + "\n"


def code_of(source):
    """Its lines, without the file's docstring and without comments."""
    return ast.unparse(ast.parse(source).body[1:]).splitlines()


def cases(table):
    """Two for each function are quick tests, and the rest slow ones."""
    for part, answers in table.items():
        for n, answer in enumerate(answers):
            yield pytest.param(part, answer, id=f"{part}-{n}", marks=[pytest.mark.slow] if n > 1 else [])


def test_the_students_files_are_built_from_their_sources():
    for name, text in BUILD["files"]().items():
        assert (EXERCISES / name).read_text("utf-8") == text, "run python exercises/teachers/build.py"


def test_the_students_files_and_their_reading_hold_no_line_of_the_four_answers():
    blank = with_bodies(SOLUTION, **dict.fromkeys(RIGHT, "raise NotImplementedError"))
    assert code_of((EXERCISES / "assignment.py").read_text("utf-8")) == code_of(blank)
    answers = {line.strip() for line in set(SOLUTION.splitlines()) - set(blank.splitlines())}
    answers -= {
        "optimizer.zero_grad()",
        "optimizer.step()",
        "logps, mask = log_probs(model, prompts, completions)",
    }
    for file in (EXERCISES / "course.ipynb", ROOT / "docs/derivation.md"):
        assert not [line for line in answers if line in file.read_text("utf-8")]


@pytest.mark.parametrize("name", ["assignment.py", "course.ipynb"])
def test_the_blank_assignment_gets_nothing_right(check, capsys, name):
    assert check["main"](EXERCISES / name) == 1
    out = capsys.readouterr().out
    assert out.count("not written yet") == 3
    assert out.count("waits for") == 2


@pytest.fixture
def solved(check):
    """The text of the solved notebook."""
    return BUILD["notebook"](is_solved=True)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "words"),
    [
        ("reinforce_loss", "", "", "right"),
        ("reinforce_loss", "-(A[:, None] * logps)", "(A[:, None] * logps)", "sign"),
        ("reinforce_loss", "logps)[mask].mean()", "logps * mask).mean()", "padding"),
        ("centred", "", "", "right"),
        ("centred", "rewards - rewards.mean()", "rewards - 1", "should give"),
        ("clipped_loss", "", "", "right"),
        ("clipped_loss", "1 - epsilon, 1 + epsilon", "0.8, 1.2", "epsilon is 0.2"),
    ],
)
def test_a_cell_grades_its_function(check, solved, capsys, name, right, wrong, words):
    Path("mine.ipynb").write_text(solved.replace(right, wrong), "utf-8")
    check["check"](check["read"](Path("mine.ipynb"))[name])
    out = capsys.readouterr().out
    assert out.startswith(f"{name}: {'wrong' if wrong else 'right'}")
    assert words in out


def run_notebook(text):
    """Its cells, in order, as one script. Returns what it printed, with each picture's curves."""
    cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    show = """
import sys
from matplotlib import pyplot
def show():
    print("picture", [[list(map(float, x.get_ydata())) for x in axes.lines] for axes in pyplot.gcf().axes])
pyplot.show = show
"""
    script = [show, f"sys.path.insert(0, {str(EXERCISES)!r})", *cells]
    Path("notebook.py").write_text("\n".join(script), "utf-8")
    done = python("notebook.py", MPLBACKEND="agg", PYTHONUTF8="1", TMPDIR=str(Path.cwd()), timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_blank_notebook_runs_from_top_to_bottom():
    out = run_notebook((EXERCISES / "course.ipynb").read_text("utf-8"))
    assert out.count("waits for the functions above") == 5
    assert "0 of 5" in out
    assert "GRPO: 30 updates" in out


@pytest.mark.slow
def test_the_solved_notebook_passes_and_each_picture_shows_what_its_text_says(solved):
    out = run_notebook(solved)
    assert out.count(": right") == 7 + 5
    pictures = map(json.loads, re.findall(r"(?m)^picture (.*)", out))
    ends = [[[mean(curve[-3:]) for curve in panel] for panel in picture] for picture in pictures]
    [[plain, shifted]], [[_, centred]], [[by_batch, by_group]], reuse, kl = ends
    assert min(plain, centred) > shifted + 0.1
    assert by_group > by_batch + 0.1
    [once, _, clipped], [_, variety_unclipped, variety_clipped] = reuse
    assert clipped > once + 0.1
    assert variety_clipped > variety_unclipped + 1
    [free, held], _ = kl
    assert free > held + 1


@pytest.mark.parametrize(("part", "body"), list(cases(RIGHT)))
def test_a_right_answer_passes(grade, part, body):
    assert grade(with_bodies(SOLUTION, **{part: body}), part) == "right"


@pytest.mark.slow
@pytest.mark.parametrize(("part", "edit"), list(cases(WRONG)))
def test_a_mistake_is_named(grade, part, edit):
    right, wrong, words = edit
    assert SOLUTION.count(right) == 1
    result = grade(SOLUTION.replace(right, wrong), part)
    print(result)
    assert result.startswith(("wrong\n", "fails\n"))
    assert words in result
    assert not re.search(r"\b(tiled|ids|trace|normaliser|micro-batch)\b", result)


@pytest.mark.parametrize("floats_or_integers", [0, 1])
def test_a_loss_gets_the_kind_of_mask_that_its_author_makes(grade, floats_or_integers):
    source = with_bodies(SOLUTION, log_probs=RIGHT["log_probs"][floats_or_integers])
    assert "As an index" in grade(source, "grpo_loss")
    assert grade(source.replace("[mask].mean()", "[(1 - mask) == 0].mean()"), "grpo_loss") == "right"


@pytest.mark.parametrize(
    ("name", "words"),
    [("bug_1", "over dim 1"), ("bug_2", "stop token is masked"), ("bug_3", "reference swapped")],
)
def test_a_planted_bug_is_one_line_and_is_named(grade, name, words):
    source = (EXERCISES / f"{name}.py").read_text("utf-8")
    assert sum(a != b for a, b in zip(code_of(source), code_of(SOLUTION), strict=True)) == 1
    assert words in grade(source, BUGS[name])


@pytest.mark.parametrize("source", ["def advantages(:", "import no_such_module", "raise SystemExit(0)", None])
def test_a_file_that_does_not_run_is_refused(check, source):
    if source:
        Path("mine.py").write_text(source, "utf-8")
    with pytest.raises(check["UserError"], match=r"mine\.py (does not run|is not a file)"):
        check["main"](Path("mine.py"))


@pytest.mark.slow
def test_the_solution_passes_and_leaves_no_files():
    done = python(EXERCISES / "check.py", ROOT / "examples/minimal.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert not done.stderr
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_folder_is_graded_into_a_table_whatever_the_default_encoding(check, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # it has no π
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("class/.ipynb_checkpoints").mkdir(parents=True)
    handed_in = {
        "=zoë.py": SOLUTION.replace("log_probs(reference", "log_probs(model"),
        "broken.py": "def advantages(:",
        ".ipynb_checkpoints/old.py": "",
    }
    for name, source in handed_in.items():
        Path("class", name).write_text(source, "utf-8")
    assert check["main"](Path("class")) == 0
    with open("class/grades.csv", encoding="utf-8-sig", newline="") as file:
        zoe, broken = csv.DictReader(file)
    assert (zoe["file"], zoe["right"], zoe["update"]) == ("'=zoë.py", "3", "wrong")
    assert "π_ref is the model as it comes in" in zoe["feedback"]
    assert (broken["right"], broken["advantages"]) == ("0", "does not run")
    assert "SyntaxError" in broken["feedback"]
    with pytest.raises(check["UserError"], match="--csv"):
        check["main"](Path("class"))


def test_a_file_that_never_ends_is_out_of_time(check):
    Path("class").mkdir()
    Path("class/loops.py").write_text("while True: pass", "utf-8")
    check["main"](Path("class"), Path("grades.csv"), time_limit=0.2)
    assert "loops.py,0,out of time" in Path("grades.csv").read_text("utf-8")


@pytest.mark.slow
def test_a_gradient_that_carries_over_to_the_next_batch_shows_in_training(grade):
    source = SOLUTION.replace("optimizer.zero_grad()", "if _: optimizer.zero_grad()")
    source = source.replace("steps=300", "steps=30")
    assert grade(source, "update") == "right"
    assert "carry over" in grade(source, "training")


@pytest.mark.slow
def test_the_planted_bugs_have_healthy_curves():
    bugs = [runpy.run_path(EXERCISES / f"{name}.py") for name in BUGS]
    model, chat = bugs[0]["tiny_model"]()
    for bug in bugs:
        curve = bug["learn"](copy.deepcopy(model), chat, bug["TINY_ROWS"], bug["tiny_cfg"])
        assert curve[0] < 0.5
        assert min(curve[-5:]) > 0.8


@pytest.mark.slow
def test_each_planted_bug_does_harm_on_its_own_task(check):
    harm = runpy.run_path(EXERCISES / "harm.py")
    start = harm["tiny_model"]()
    results = {n: harm["results"](n, start) for n in (1, 2, 3)}
    assert results[1]["right code"] > 1.5 * results[1]["bug_1.py"]
    assert results[2]["bug_2.py"] > 1.3 * results[2]["right code"]
    assert results[3]["right code"] > 1.3 * results[3]["bug_3.py"]
