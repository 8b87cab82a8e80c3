"""A trace to try the kit on. Its trainer has one convention of its own, and one bug."""

from torch import Tensor

from plaingrpo.audit.probe_inputs import GROUP_SIZE, inputs
from plaingrpo.audit.probing import call
from plaingrpo.audit.trace import Trace


def _trainer(t: dict[str, Tensor]) -> dict[str, Tensor]:
    R = t["rewards"].view(-1, GROUP_SIZE)
    A = ((R - R.mean(1, keepdim=True)) / (R.std(1, keepdim=True) + 1e-4)).flatten()
    ratio = (t["logps"] - t["old_logps"]).exp()
    terms = -ratio.clamp(0.8, 1.2) * A[:, None]  # the bug: no minimum with the unclipped term
    mask = t["completion_mask"]
    means = (terms * mask).sum(1) / mask.sum(1)  # the convention: each completion weighs the same
    return {"advantages": A, "loss": means.mean()}


def sample_trace() -> Trace:
    given = inputs()
    used = {name: given[name] for name in ("rewards", "group", "completion_mask", "logps", "old_logps")}
    return used | call(_trainer, used)
