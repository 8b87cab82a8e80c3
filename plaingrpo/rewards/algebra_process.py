"""The process in which math-verify runs. For each line [gold, answer, seconds] it prints True or False.

It imports nothing of ours, so that it starts quickly. The library's own time limit is off: it cannot start on
Windows or in a thread, and cannot stop a long calculation in C.
"""

import faulthandler
import json
import signal
import sys
from typing import Any

_DIGITS_COMPARED = 1000  # of irrational numbers; fractions are compared exactly


def _are_equal(gold: str, answer: str) -> bool:
    from math_verify import verify

    try:
        sides = [_read(gold), _read(answer)]
        return bool(verify(*sides, numeric_precision=_DIGITS_COMPARED, timeout_seconds=None))
    except Exception:  # sympy can raise anything on what a model wrote.
        return False


def _read(text: str) -> list[Any]:
    """The library's reading of all of the text, as a list of one expression or of none."""
    import math_verify

    # By default it drops a last m, h, s or \text{...} as a unit.
    keeps_all = math_verify.LatexNormalizationConfig(
        basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="all"
    )
    how = math_verify.LatexExtractionConfig(normalization_config=keeps_all)
    found = math_verify.parse(f"\\boxed{{{text}}}", [how], "no_fallback", "first_match", parsing_timeout=0)
    return [_exact(expression) for expression in found]


def _exact(expression: Any) -> Any:
    """With decimals as fractions, and powers and factorials worked out, so that nothing is rounded."""
    import sympy  # type: ignore[import-untyped]

    fractions = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    expression = expression.xreplace(fractions)
    return expression.doit() if isinstance(expression, sympy.Expr) else expression


if __name__ == "__main__":
    # A run that is told to stop still finishes its update. This process ends when its input does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(_are_equal("(x+1)^2", "x^2+2x+1"), flush=True)  # This first verdict shows that the library works.
    for line in sys.stdin:
        gold, answer, seconds = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # Its thread does not wait for Python's lock.
        verdict = _are_equal(gold, answer)
        faulthandler.cancel_dump_traceback_later()
        print(verdict, flush=True)
