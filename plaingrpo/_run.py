"""A run: the things that the loop in grpo.py works with, and the records that it leaves."""

import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from tqdm import tqdm

from plaingrpo import UserError, _checkpoint, _folder, _summary
from plaingrpo._chat import Chat
from plaingrpo._checkpoint import State
from plaingrpo._console import Interrupted, say, warn
from plaingrpo._data import Data
from plaingrpo._episodes import Episodes
from plaingrpo._functions import Function
from plaingrpo._lora import plain_weights, save_adapter
from plaingrpo._metrics import Tally, cannot_learn
from plaingrpo._plan import Plan
from plaingrpo._pretrained import save_model
from plaingrpo._ranks import Ranks
from plaingrpo._rollouts import Rollout, to_lines
from plaingrpo._scoring import Scorer
from plaingrpo.collate import Batch
from plaingrpo.model import Transformer
from plaingrpo.sampler import Sampling

if TYPE_CHECKING:
    from plaingrpo.grpo import Config


@contextmanager
def out_of_memory(what: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error).lower()
        if isinstance(error, RuntimeError) and "out of memory" not in text and "allocate memory" not in text:
            raise
        raise UserError(f"out of memory. Lower {what}.") from error


@dataclass(repr=False)  # a repr would hold all of the data
class Run:
    cfg: "Config"
    plan: Plan
    ranks: Ranks
    model: Transformer
    chat: Chat
    sampling: Sampling
    train_data: Data
    eval_data: Data | None
    scorer: Scorer
    episodes: Episodes
    compute_metrics: Function | None
    reference: Transformer | None = None
    folder: Path | None = None  # None for --explain
    config: dict[str, Any] = field(default_factory=dict)  # config.json
    state: State = field(default_factory=State)
    signal: int = 0  # one that asked the run to stop
    warm_up_seconds: float | None = None
    _bar: "tqdm[NoReturn] | None" = None
    _started: float = 0.0
    _step_started: tuple[float, float] = (0.0, 0.0)  # the clock, and the ranks' clock
    _sampling_seconds: float = 0.0

    @property
    def _writes(self) -> Path | None:
        return self.folder if self.ranks.is_main else None

    # ------------------------------------------------------------------------ for the loop

    def reward(self, rollouts: list[Rollout], data: Data) -> None:
        state = SimpleNamespace(global_step=self.state.step, max_steps=self.plan.steps, epoch=self._epoch())
        state.num_input_tokens_seen, state.is_world_process_zero = self.state.num_tokens, self.ranks.is_main
        self.scorer(rollouts, data, state)

    def gradients(self) -> list[Tensor]:
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        self.ranks.sum_gradients(grads)
        return grads

    def _epoch(self) -> float:
        return self.state.step / max(1, self.plan.steps_per_epoch)

    # ------------------------------------------------------------------------ records

    def progress_bar(self, label: str, total: int, unit: str, **look: Any) -> "tqdm[NoReturn]":
        quiet = self.cfg.disable_tqdm or not self._writes
        pause = 0.1 if sys.stderr.isatty() else 30  # a log file needs no animation
        return tqdm(desc=label, total=total, unit=unit, disable=quiet, leave=False, mininterval=pause, **look)

    def write_rollouts(self, split: str, rollouts: list[Rollout], batch: Batch, data: Data) -> None:
        if not (folder := self._writes):
            return
        for picture in {picture for rollout in rollouts for picture in data.pictures[rollout.row]}:
            if not (path := folder / "images" / picture.name).exists():  # so that a replay needs no data file
                with _folder.atomically(path) as draft:
                    path.parent.mkdir(exist_ok=True)
                    draft.write_bytes(picture.content())
        head = {"step": self.state.step, "mode": split} | (
            {"epoch_size": self.plan.rows} if split == "train" else {}
        )
        _folder.append(
            folder / "rollouts.jsonl", (head | line for line in to_lines(rollouts, batch, data, self.chat))
        )

    def count_generation(self, rollouts: list[Rollout], batch: Batch) -> None:
        tally, streaks = Tally(self.cfg), self.state.streaks
        tally.add_rollouts(rollouts)
        self.state.note(summary := tally.summary())
        self.state.num_tokens += sum(map(len, batch.prompt_ids + batch.completion_ids))
        self.write_rollouts("train", rollouts, batch, self.train_data)
        reason = cannot_learn(streaks, rollouts, summary)
        streaks["seen"] = streaks.get("seen", 0) + 1
        lasting = streaks["generations"] >= 3 and streaks["groups"] >= 16
        whole_run = (
            streaks["generations"] == streaks["seen"] > self.plan.parts(self.plan.steps - 1)[-1].generation
        )
        if reason and (lasting or whole_run) and not streaks.get("said") and not self.cfg.explain:
            streaks["said"] = 1
            warn(reason)

    def count_update(self, tally: Tally, grad_norm: float, rate: float) -> None:
        state, (clock, ranks_clock) = self.state, self._step_started
        state.step += 1
        state.note(
            tally.summary()
            | {"step_time": time.perf_counter() - clock, "sampling_time": self._sampling_seconds}
        )
        state.note({"communication_time": self.ranks.seconds - ranks_clock} if self.ranks.world > 1 else {})
        state.latest = {"grad_norm": grad_norm, "learning_rate": rate, "epoch": self._epoch()}
        if self._bar is not None:
            self._bar.update()

    @contextmanager
    def timed_sampling(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._sampling_seconds += time.perf_counter() - started

    def _start_step(self) -> None:
        self._step_started, self._sampling_seconds = (time.perf_counter(), self.ranks.seconds), 0.0

    def log(self, split: str, metrics: dict[str, Any]) -> dict[str, Any]:
        record: dict[str, Any] = _folder.finite({"step": self.state.step, "mode": split} | metrics)
        record |= {"step": self.state.step, "mode": split}  # whatever a reward named its own metrics
        if folder := self._writes:
            _folder.append(folder / "metrics.jsonl", [record])
            if (
                split == "eval"
                or self.cfg.disable_tqdm
                or self.plan.steps / max(self.cfg.logging_steps, 1) <= 20
            ):
                say(_summary.line(record))
            if split == "train" and self._bar is not None and record.get("reward") is not None:
                self._bar.set_postfix_str(f"reward {record['reward']:.3f}", refresh=False)
        self._start_step()
        return record

    # ------------------------------------------------------------------------ checkpoints

    def _saved_weights(self) -> dict[str, Tensor]:
        """The weights that the model's own files cannot give back."""
        built = self.chat.source.folder is None
        weights: dict[str, Tensor] = {
            f"model.{n}": p for n, p in self.model.named_parameters() if p.requires_grad or built
        }
        if self.reference and (built or self.cfg.sync_ref_model):
            own = set(map(id, self.model.parameters()))
            weights |= {f"reference.{n}": p for n, p in self.reference.named_parameters() if id(p) not in own}
        return weights

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        """Continue from the newest checkpoint, if there is one. Only then is the folder touched."""
        if self.folder is None:
            raise UserError("explain=True trains nothing: pass that Config to main(), not to train()")
        if self.cfg.resume and (found := _folder.checkpoints(self.folder)):
            tensors = _checkpoint.load(found[-1], self.state, self.train_data)
            if self.state.step > self.plan.steps:
                raise UserError(
                    f"the run has made {self.state.step} updates already: raise --max_steps to go on"
                )
            for name, weight in self._saved_weights().items():
                weight.detach().copy_(tensors[name])
            for name, p in self.model.named_parameters():
                if p.requires_grad and self.ranks.trains:
                    moments = {key: tensors[f"{key}.{name}"] for key in ("step", "exp_avg", "exp_avg_sq")}
                    optimizer.state[p] = {key: x.to(p.device, copy=True) for key, x in moments.items()}
            say(f"Resuming from {found[-1]}.")
        self.state.step = self.ranks.from_main(mine := self.state.step)
        if mine != self.state.step:
            raise UserError(f"rank {self.ranks.rank} cannot see {self.folder}/checkpoint-{self.state.step}")
        if folder := self._writes:
            _folder.rewind(folder, self.state.log_sizes)
            write_config(folder, self.config)
            if "tokenizer.json" in self.chat.source.files:  # the report reads tokens with it
                with _folder.atomically(folder / "tokenizer.json") as draft:
                    draft.write_bytes(self.chat.source.files["tokenizer.json"])
        if not self.ranks.trains and self.cfg.sampler_dtype:
            self.model.to(torch.float64 if self.cfg.sampler_dtype == "float64" else torch.float32)
            self.model.bfloat16_compute = self.cfg.sampler_dtype == "bfloat16"
        self.ranks.send_weights(self.model, self.state.step, to_all=True)
        self._bar = (
            self.progress_bar("GRPO", self.plan.steps, "update", initial=self.state.step)
            if self.plan.steps
            else None
        )
        self._started = time.perf_counter()
        self._start_step()

    def save_if_due(self, optimizer: torch.optim.Optimizer) -> None:
        state, plan, stop = self.state, self.plan, max(self.ranks.gather(self.signal))
        if (stop or plan.is_due(self.cfg.save_steps, state.step)) and (folder := self._writes):
            state.log_sizes, tensors = _folder.log_sizes(folder), self._saved_weights()
            for name, p in self.model.named_parameters():
                tensors |= {f"{key}.{name}": x for key, x in optimizer.state.get(p, {}).items()}
            _checkpoint.save(folder, state, tensors, with_batch=not plan.parts(state.step)[0].is_new)
            for old in _folder.checkpoints(folder)[: -(self.cfg.save_total_limit or sys.maxsize)]:
                _folder.discard(old)
        if stop and state.step < plan.steps:
            self.ranks.gather(None)  # the checkpoint is whole before any rank exits
            raise Interrupted(f"Stopped and saved after update {state.step}. {self.how_to_continue()}", stop)
        self._start_step()

    def stop_if_asked(self) -> None:
        """Before the first update there is nothing to save, so a signal need not wait for one."""
        if self.state.step == 0 and (stop := max(self.ranks.gather(self.signal))):
            raise Interrupted(f"Stopped before the first update. {self.how_to_continue()}", stop)

    def how_to_continue(self) -> str:
        script = sys.argv[0] if sys.argv[0].endswith("grpo.py") else None
        if self.ranks.world > 1:
            program = [
                "torchrun",
                "--nproc-per-node",
                str(self.ranks.world),
                *([script] if script else ["-m", "plaingrpo"]),
            ]
        else:
            program = [Path(sys.executable).name if sys.prefix == sys.base_prefix else sys.executable]
            program += [script] if script else ["-m", "plaingrpo"]
        return f"Continue with:\n  {shlex.join([*program, '--resume', '--output_dir', str(self.folder)])}"

    def finish(self) -> None:
        """Write final/ and the adapter, and sum the run up."""
        if not (folder := self._writes):
            return
        seconds, source = time.perf_counter() - self._started, self.chat.source
        self.close_bar()
        folders = {"final": True} | ({"base": False} if self.cfg.lora_r and source.folder is None else {})
        for name, merged in folders.items():
            with _folder.atomically(folder / name) as draft:
                save_model(self.model, plain_weights(self.model, merged), source, draft)
        if self.cfg.lora_r:
            with _folder.atomically(folder / "adapter") as draft:
                draft.mkdir()
                save_adapter(self.model, self.config["model"] or str(folder.absolute() / "base"), draft)
        say(_summary.closing(folder, self.cfg, self.plan.steps, seconds, self.warm_up_seconds))

    def close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()


def write_config(folder: Path, config: dict[str, Any]) -> None:
    with _folder.atomically(folder / "config.json") as draft:
        draft.write_text(json.dumps(config, indent=2) + "\n")
