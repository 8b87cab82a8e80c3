"""Grade the assignment: each function by itself, and then a training run with all of them.

The exit status is 0 if everything is right, 1 if not, and 2 if the file cannot be run at all.
Given a folder, it grades each .py and .ipynb file in it into a CSV file, and the status is 0.
"""

import argparse
import ast
import csv
import io
import json
import re
import runpy
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import graders
from graders import Grader, Mistake, Student

from plaingrpo import UserError
from plaingrpo.command import exit_status

ASSIGNMENT = Path(__file__).resolve().with_name("assignment.py")

# What is graded, and what must be right before that makes sense.
PARTS = {
    "advantages": [],
    "log_probs": [],
    "grpo_loss": [],
    "update": ["log_probs", "grpo_loss"],
    "training": ["advantages", "update"],
}

TIME_LIMIT = 300  # seconds, for each file of a folder
OF_THE_GRADER = re.compile(rf"({'|'.join(PARTS)}|error): |    \S")  # how a line of feedback begins
MOST_LINES = 200  # of one file's feedback

# Words in an error of PyTorch's, and what they usually mean here.
HINTS = {
    "must match the size": "To meet [N, T], a tensor [N] needs [:, None], and a mean needs keepdim=True.",
    "backward through the graph a second time": (
        "Each step needs new log-probs from the model, while the old ones must have no gradient."
    ),
    "modified by an inplace operation": "Write x = x * y, not x *= y. Give the old log-probs no gradient.",
    "does not require grad": "The new log-probs must be computed outside torch.no_grad(), and not detached.",
}


def describe(error: BaseException, files: Collection[str]) -> str:
    """An error, with the last line that it came through in one of the student's files or cells."""
    text = f"{type(error).__name__}: {error}"
    for words, hint in HINTS.items():
        if words in str(error):
            text += f"\n{hint}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    if frames:
        return f"line {frames[-1].lineno}: {frames[-1].line}\n{text}"
    return text


def read(file: Path) -> Student:
    """Run a file without its `__main__` block, or the definitions in a notebook."""
    if not file.is_file():
        raise UserError(f"{file} is not a file. Name your copy of assignment.py or course.ipynb.")
    sys.path.append(str(file.parent))  # it may import its neighbours
    try:
        return read_notebook(file) if file.suffix == ".ipynb" else Student(runpy.run_path(str(file)))
    except (Exception, SystemExit) as error:
        raise UserError(f"{file} does not run as Python: {describe(error, [str(file)])}") from error


def read_notebook(file: Path) -> Student:
    """Its imports, definitions and constants. Whatever else calls a function may train, and is left out.

    As in Jupyter, something that fails does not stop the rest.
    """
    statements = []
    for cell in json.loads(file.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            source = re.sub(r"(?m)^[%!].*", "", "".join(cell["source"]))  # those lines are not Python
            with suppress(SyntaxError):
                statements += ast.parse(source).body
    names: dict[str, Any] = {"__name__": "notebook"}
    for statement in statements:
        has_calls = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        if isinstance(statement, ast.FunctionDef | ast.ClassDef) or not has_calls:
            with suppress(Exception):
                exec(compile(ast.Module([statement], []), "a cell", "exec"), names)
    return Student(names)


def grade(grader: Grader, student: Student) -> str:
    """One part's grade: "right", or what is wrong."""
    try:
        grader(student)
    except NotImplementedError:
        return "not written yet"
    except Mistake as mistake:
        return f"wrong\n{mistake}"
    except (Exception, SystemExit) as error:
        graded = [function for name, function in student.items() if name in vars(graders)]
        files = [function.__code__.co_filename for function in graded if hasattr(function, "__code__")]
        return f"fails\n{describe(error, files)}"
    return "right"


def show(name: str, result: str) -> None:
    print(f"{name}: {result}".replace("\n", "\n    "), flush=True)


def check(function: Callable[..., Any]) -> None:
    """In a notebook: grade a function that a cell has defined."""
    show(function.__name__, grade(getattr(graders, function.__name__), Student(function.__globals__)))


def check_all(names: dict[str, Any]) -> list[str]:
    """Print the grade of each part. Returns the parts that are right."""
    right: list[str] = []
    for name, needs in PARTS.items():
        missing = " and ".join(need for need in needs if need not in right)
        result = f"waits for {missing}" if missing else grade(getattr(graders, name), Student(names))
        show(name, result)
        if result == "right":
            right.append(name)
    print(f"\n{len(right)} of {len(PARTS)} are right.")
    return right


# ---------------------------------------------------------------------------- a class's files


def grade_folder(folder: Path, table: Path, seconds: float) -> None:
    """Write a line for each file, as soon as it is graded."""
    names = []
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        is_hidden = "/." in f"/{name}"  # such as Jupyter's backups
        if file.suffix in (".py", ".ipynb") and not is_hidden:
            names.append(name)
    if not names:
        raise UserError(f"{folder} holds no .py or .ipynb file")
    try:  # The encoding's mark tells Excel that it is UTF-8.
        output = table.open("x", encoding="utf-8-sig", errors="backslashreplace", newline="")
    except OSError as error:
        raise UserError(f"cannot make {table}: {error.strerror}. Name another with --csv.") from error
    with output:
        writer = csv.writer(output)
        writer.writerow(["file", "right", *PARTS, "feedback"])
        for name in names:
            grades, feedback = grade_alone(folder / name, seconds)
            right = grades.count("right")
            writer.writerow([as_text(name), right, *map(as_text, grades), as_text(feedback)])
            output.flush()
            print(f"{name}: {right} of {len(PARTS)}", flush=True)
    print(f"The grades are in {table}.")


def grade_alone(file: Path, seconds: float) -> tuple[list[str], str]:
    """Grade a file in a process of its own. Returns each part's grade, and the feedback."""
    command = [sys.executable, str(Path(__file__).resolve()), str(file.resolve())]
    grades = dict.fromkeys(PARTS, "does not run")
    feedback: deque[str] = deque(maxlen=MOST_LINES)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log = Path(folder, "printed")
        with log.open("wb") as output:
            try:
                subprocess.run(command, input=b"", stdout=output, stderr=output, cwd=folder, timeout=seconds)
            except subprocess.TimeoutExpired:
                grades = dict.fromkeys(PARTS, "out of time")
        with log.open(encoding="utf-8", errors="replace") as printed:
            for line in filter(OF_THE_GRADER.match, printed):  # The student's code may print too.
                feedback.append(line)
                part, _, result = line.rstrip().partition(": ")
                if part in grades:
                    grades[part] = result
    return list(grades.values()), "".join(feedback)


def as_text(cell: str) -> str:
    """A spreadsheet would take some first characters for the start of a formula."""
    return f"'{cell}" if re.match(r"\W", cell) else cell


def main(file: Path, table: Path | None = None, time_limit: float = TIME_LIMIT) -> int:
    """Returns the exit status."""
    if file.is_dir():
        grade_folder(file, table or file / "grades.csv", time_limit)
        return 0
    return 0 if check_all(read(file)) == list(PARTS) else 1


if __name__ == "__main__":
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A file's default encoding may have no π.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=ASSIGNMENT, help="default: assignment.py")
    parser.add_argument("--csv", dest="table", type=Path, help="for a folder (default: grades.csv in it)")
    parser.add_argument(
        "--time_limit",
        type=float,
        default=TIME_LIMIT,
        help="seconds for each of its files (default: %(default)s)",
    )
    with exit_status():
        status = main(**vars(parser.parse_args()))
    sys.exit(status)
