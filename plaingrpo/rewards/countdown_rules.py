"""The countdown puzzle: reach a target with + - * /, using each of some numbers once."""

import ast
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from plaingrpo import UserError
from plaingrpo.rewards.finding import GAP, conclusion, offered
from plaingrpo.rewards.spelling import plain

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_ARITHMETIC = re.compile(r"(?:(?<![\w.])-)?[\d(](?:[\d ()+*/-]|\.(?=\d))*")
_OPERATION = re.compile(r"[\d)] ?[-+*/] ?[\d(]")
_LONGEST_EQUATION = 200  # characters


def _puzzle(nums: Any, target: Any) -> tuple[list[Fraction], Fraction]:
    """A row's numbers in rising order, and its target."""
    with suppress(ValueError, ZeroDivisionError):
        given = sorted(map(Fraction, re.findall(r"\d+(?:\.\d+)?", str(nums))))
        if given:
            return given, Fraction(str(target).strip())
    raise UserError(f"countdown needs numbers as nums and target, not {nums!r:.60} and {target!r:.40}")


def solves(reply: str, nums: Any, target: Any) -> bool:
    given, goal = _puzzle(nums, target)
    # A final answer that is only the target, as in "The answer is 10", leaves the equation to the prose.
    texts = [text for text in offered(reply).answers if re.search(r"[-+*/×÷\\]", text)]
    return all(_reaches(_last_equation(text), given, goal) for text in texts or [conclusion(reply)])


def _last_equation(text: str) -> str:
    """The last stretch of arithmetic, or "" if there is none, it is one of several, or it was cut off."""
    text = plain(text).replace("\\div", "/")
    stretches = [stretch for stretch in _ARITHMETIC.finditer(text) if _OPERATION.search(stretch[0])]
    if not stretches or GAP in text:
        return ""
    last = stretches[-1]
    if len(last[0]) > _LONGEST_EQUATION or re.search(r"[\d)] or $", text[: last.start()]):
        return ""
    equation = last[0].rstrip(" (+*/-")  # what is left of "(which works)" or "- done"

    # Brackets without a partner belong to the text around it.
    for _ in range(equation.count(")") - equation.count("(")):
        equation = equation.removesuffix(")").rstrip()
    for _ in range(equation.count("(") - equation.count(")")):
        equation = equation.removeprefix("(").lstrip()
    return equation


def _reaches(equation: str, given: list[Fraction], goal: Fraction) -> bool:
    used: list[Fraction] = []
    try:
        value = _calculate(ast.parse(equation, mode="eval").body, used)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return False
    return value == goal and sorted(used) == given


def _calculate(node: ast.expr, used: list[Fraction]) -> Fraction:
    """The value of a parsed expression. Its numbers are added to `used`."""
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        used.append(Fraction(str(node.value)))
        return used[-1]
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_calculate(node.left, used), _calculate(node.right, used))
    raise ValueError("not plain arithmetic")
