"""--report_to: the numbers of each record, for tensorboard and wandb, under the names that TRL gives them."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

from plaingrpo import Json, UserError
from plaingrpo.config import Config
from plaingrpo.run_folder import disk, log_files

Tracker = Callable[[int, dict[str, float]], object]  # takes the step and the numbers

_WANDB_STEP = "train/global_step"


def check_installed(cfg: Config) -> None:
    for name in cfg.report_to or ():
        if not find_spec(name):
            raise UserError(f"--report_to {name} needs that library: pip install {name}")


def send(trackers: list[Tracker], record: Json) -> None:
    """`reward` goes out as train/reward, and `eval_reward` as eval/reward."""
    mode = record["mode"]
    prefix = "eval_" if mode == "eval" else ""
    numbers = {}
    for name, value in record.items():
        if name != "step" and isinstance(value, (int, float)):
            numbers[f"{mode}/{name.removeprefix(prefix)}"] = value
    for tracker in trackers:
        tracker(record["step"], numbers)


@contextmanager
def _tensorboard(folder: Path, _config: Json) -> Iterator[Tracker]:
    """Open this once the logs are cut back to the checkpoint: the board will then show what they hold."""
    from torch.utils.tensorboard import SummaryWriter

    # `purge_step` hides what was logged from its step on, which a resumed run will log again.
    records = log_files.metrics(folder)
    last_step = records[-1]["step"] if records else 0

    with disk.writing(folder / "tensorboard"):
        writer = SummaryWriter(folder / "tensorboard", purge_step=last_step, flush_secs=10)

    def write(step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            writer.add_scalar(name, value, step)

    with closing(writer):
        for record in records:
            if record["step"] == last_step:  # hidden too, since that step's evaluation may still be to come
                send([write], record)
        yield write


@contextmanager
def _wandb(folder: Path, config: Json) -> Iterator[Tracker]:
    """A run that the user has open gets our numbers, and stays open. Otherwise we start one, and end it."""
    import wandb

    file = folder / "wandb-id"  # so that a resumed run goes on in the same charts
    our_id = file.read_text("utf-8").strip() if file.exists() else uuid4().hex
    users_run = wandb.run
    try:
        run = users_run or wandb.init(
            dir=folder,
            name=config["run_name"] or folder.name,
            config=config,
            id=our_id,
            resume="allow",
            reinit="return_previous",  # an open run need not be `wandb.run`
        )
    except wandb.Error as error:
        raise UserError(
            f"--report_to wandb: {error}. Run `wandb login`, or set WANDB_MODE=offline."
        ) from error

    def write(step: int, numbers: dict[str, float]) -> None:
        run.log(numbers | {_WANDB_STEP: step})

    if users_run or run.id != our_id:
        run.config.setdefaults(config)
        run.define_metric("train/*", step_metric=_WANDB_STEP)
        run.define_metric("eval/*", step_metric=_WANDB_STEP)
        yield write
        return

    # Not `with run`, which prints a traceback for any exception, and marks the run as failed.
    exit_code = 1
    try:
        disk.write(file, our_id.encode())
        run.define_metric("*", step_metric=_WANDB_STEP)
        yield write
        exit_code = 0
    except GeneratorExit:  # the caller wants no more records, as in `evaluate` or after a `break`
        exit_code = 0
        raise
    finally:
        run.finish(exit_code=exit_code)


OPEN = {"tensorboard": _tensorboard, "wandb": _wandb}
