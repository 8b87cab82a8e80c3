"""Config: the options of a run, checked and layered."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from plaingrpo import UserError
from plaingrpo.config import rules
from plaingrpo.config.checking import checked
from plaingrpo.config.fields import Fields
from plaingrpo.config.layers import resolve

_NORMALIZERS = {"grpo": "sequence", "sapo": "sequence", "dr_grpo": "constant", "bnpo": "micro_batch"}


@dataclass(frozen=True, kw_only=True)
class Config(Fields):
    """Every option, each also a flag. What you give overrides a resumed run, a preset and a task's recipe.

    With `resume=True` it reads the options of the run in `output_dir`. Otherwise it reads no file.
    """

    # This is no option. dataclasses.replace hands it on, beside the options that this preset has set.
    _preset: str | None = field(default=None, repr=False, compare=False)

    def __new__(cls, **given: Any) -> Self:
        like = given.get("like")
        if given.pop("_preset", like) != like:
            raise UserError(
                "dataclasses.replace cannot change like, since it keeps the old objective's options. "
                f"Make a new Config(like={like!r}, ...)."
            )
        made = super().__new__(cls)
        if given:  # __init__ cannot tell a default from an equal argument
            vars(made)["_given"] = checked(cls, given)
        return made

    def __post_init__(self) -> None:
        values = resolve(type(self), vars(self).pop("_given", {}))
        vars(self).update(values, _preset=values["like"])
        rules.refuse_contradictions(self)

    @property
    def normalizer_in_use(self) -> str:
        """`normalizer`, or else the one that goes with `loss_type`."""
        return self.normalizer or _NORMALIZERS.get(self.loss_type, "token")

    @property
    def min_lr_rate(self) -> float:
        """The share of the learning rate at which cosine_with_min_lr ends."""
        kwargs = self.lr_scheduler_kwargs or {}
        if "min_lr" in kwargs:
            return kwargs["min_lr"] / (self.learning_rate or 1)
        return kwargs.get("min_lr_rate", 0)

    def for_ranks(self, ranks: int) -> Self:
        """The options for a run on this many training ranks. Mistakes are found here, before any download."""
        rules.note_surprises(self)
        rules.refuse_missing_files(self)
        size = rules.fitting_batch_size(self, ranks)
        if size == self.per_device_train_batch_size:
            return self
        return replace(self, per_device_train_batch_size=size)


def check_options(**options: Any) -> None:
    """Raise a UserError, which is a ValueError, unless Config would take each of these values."""
    if checked(Config, options) != options:
        raise UserError(f"give each of {options} as --help spells it")
