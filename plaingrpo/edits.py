"""An edit to grpo.py acts, or the run is refused.

The package calls the definitions in grpo.py wherever it can. But some options stand in for one of them, and
an edit there would be skipped. So each such definition has a digest, by which an edit is known.
"""

import hashlib
import inspect
import re
from functools import cache, reduce
from types import CodeType

from plaingrpo import UserError
from plaingrpo.config import Config

# Whoever changes one of these for good must bring what stands in for it in line, and then its digest.
# tests/test_edits.py prints the new one.
DIGESTS = {
    "advantages": "f975113af1d9",
    "token_weights": "1f24e79e3721",
    "grpo_loss": "e45a55b2e142",
    "Policy.make_reference": "9598d8f71e2d",
    "Policy.weigh": "f642ae165104",
    "Policy.batch_loss": "bf23ac7fc35b",
    "Policy.learning_rate": "c2f85811adc7",
    "Task.prompt": "e37f2d9374af",
    "Task.reward_of": "b2673419c18e",
    "warm_up": "93f30a1b0e8f",
    "sort_reward": "2e394bd7935b",
    "main": "734fc268fbb5",
}


@cache
def _text(code: CodeType | None) -> str:
    """A function's source, without comments and empty lines."""
    try:
        source = inspect.getsource(code)  # type: ignore[arg-type]
    except (OSError, TypeError):  # it was typed at a prompt, or is no Python function
        return "unknown"
    lines = (re.sub("#.*", "", line).rstrip() for line in source.splitlines())
    return "\n".join(line for line in lines if line)


def digest(module: object, name: str) -> str:
    """Of a function, or of a class's methods, as they are now. So it also sees a patch at run time."""
    definition = reduce(lambda owner, part: getattr(owner, part, None), filter(None, name.split(".")), module)
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = [inspect.unwrap(x.fget if isinstance(x, property) else x) for x in members]  # type: ignore[arg-type]
    texts = [_text(getattr(function, "__code__", None)) for function in functions if callable(function)]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:12]


def is_edited(cfg: Config, name: str) -> bool:
    return digest(cfg.program.module, name) != DIGESTS[name]


def refuse_edits(cfg: Config, names: list[str], stand_in: str, cure: str = "Leave that out") -> None:
    """Call this wherever `stand_in`, which names an option or the like, takes the place of these."""
    for name in names:
        if is_edited(cfg, name):
            raise UserError(
                f"{name} in {cfg.program.file.name} is edited, but would not run: {stand_in} stands in for "
                f"it. {cure}, or make your change in `train` or `Policy.backward`, which always run."
            )
