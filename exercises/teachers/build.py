"""Write assignment.py, course.ipynb and the bug files, from examples/minimal.py and course.md.

    python exercises/teachers/build.py                 after a change to either
    python exercises/teachers/build.py solved.ipynb    only the notebook, with its solution

In course.md each Python block is a cell. A line `# exercise: NAME` or `# given: NAME` stands for that
function of minimal.py or classroom.py. The students' notebook lacks the body of each that a cell checks.
"""

import ast
import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

EXERCISES = Path(__file__).resolve().parent.parent
SOLUTION = (EXERCISES.parent / "examples/minimal.py").read_text("utf-8")

BLANKS = ("advantages", "log_probs", "grpo_loss", "update")
ASSIGNMENT = """\
Write GRPO: fill in `advantages`, `log_probs`, `grpo_loss` and `update`, as their docstrings say.

    python exercises/check.py        grades what you have so far, and names your mistakes
    python exercises/assignment.py   teaches a tiny model to answer sums, with your code

docs/derivation.md derives the formulas. Leave the rest of this file as it is.
"""

BUGS = {  # the right text, and the wrong
    1: ("rewards - rewards.mean(1,", "rewards - rewards.mean(0,"),
    2: ("torch.ones(len(completion), dtype=torch.bool)", "torch.tensor(completion) != 0"),
    3: ("u = ref_logps - logps", "u = logps - ref_logps"),
}
BUG = """Find the bug. One line of this GRPO is wrong, and yet its reward rises. The docstrings are right.

    python exercises/bug_{n}.py                      trains a tiny model
    python exercises/harm.py {n}                     trains it on a task where this bug does harm
    python exercises/check.py exercises/bug_{n}.py   names the bug, or confirms your fix
"""


def with_heading(source: str, heading: str) -> str:
    """The solution's docstring is replaced, but for its last paragraph."""
    return '"""' + heading + source[source.index("\nShapes:") :]


def with_blanks(source: str, names: Collection[str]) -> str:
    """These functions keep only their signatures and docstrings."""
    lines = source.split("\n")
    for function in reversed(ast.parse(source).body):
        if isinstance(function, ast.FunctionDef) and function.name in names:
            lines[function.body[0].end_lineno : function.end_lineno] = ["    raise NotImplementedError"]
    return "\n".join(lines)


def functions_of(source: str) -> dict[str, str]:
    functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    return {function.name: str(ast.get_source_segment(source, function)) for function in functions}


def notebook(is_solved: bool) -> str:
    functions = functions_of((EXERCISES / "classroom.py").read_text("utf-8")) | functions_of(SOLUTION)
    course = Path(__file__).with_name("course.md").read_text("utf-8")
    course = re.sub(r"(?m)^# (?:exercise|given): (\w+)$", lambda line: functions[line[1]], course)
    cells = []
    for n, text in enumerate(re.split(r"(?m)^```(?:python)?$", course)):  # prose and code take turns
        cell: dict[str, Any] = {"cell_type": "markdown", "id": f"cell-{n}", "metadata": {}}
        if n % 2:
            cell |= {"cell_type": "code", "execution_count": None, "outputs": []}
            text = text if is_solved else with_blanks(text, re.findall(r"\bcheck\((\w+)\)", text))
        if text.strip():
            cells.append(cell | {"source": text.strip().splitlines(keepends=True)})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    content = {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(content, indent=1, ensure_ascii=False) + "\n"


def files() -> dict[str, str]:
    """The text of each file that students get."""
    assignment = with_blanks(with_heading(SOLUTION, ASSIGNMENT), BLANKS)
    assignment = assignment.replace(
        "import pad_sequence", "import pad_sequence  # noqa: F401 (you may want it)"
    )
    made = {"assignment.py": assignment, "course.ipynb": notebook(is_solved=False)}
    for n, (right, wrong) in BUGS.items():
        made[f"bug_{n}.py"] = with_heading(SOLUTION, BUG.format(n=n)).replace(right, wrong)
    return made


if __name__ == "__main__":
    if sys.argv[1:]:
        with open(
            sys.argv[1], "x", encoding="utf-8"
        ) as file:  # never over a notebook that someone has filled in
            file.write(notebook(is_solved=True))
    else:
        for name, text in files().items():
            (EXERCISES / name).write_text(text, "utf-8", newline="\n")
