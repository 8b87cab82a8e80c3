"""Runs one scenario, and judges what the trainer did in it."""

import math
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from plaingrpo import Json
from plaingrpo.audit.card.gradient import Reader, gradient_of
from plaingrpo.audit.card.objective import Objective, Update, bug
from plaingrpo.audit.card.sampling import sampler_faults
from plaingrpo.audit.card.scenarios import Job
from plaingrpo.audit.card.watching import EVAL_REWARD, Watcher
from plaingrpo.audit.verdict import Finding
from plaingrpo.model import save

Train = Callable[[Job], object]
Records = list[Json]
_EVAL_PROMPTS = 6


def follow(train: Train, run: Watcher, objective: Objective) -> tuple[list[Finding], Records]:
    """The findings, and the trainer's logs. NotImplementedError means that the scenario was not tested."""
    try:
        records = _watch(train, run)
    except NotImplementedError:
        raise
    except Exception:
        return [bug("loop=raises", traceback.format_exc(limit=-1))], []

    options = run.scenario.options
    groups = [Counter(sample.prompt for sample in batch) for batch in run.batches]
    steps = {len(run.models), len(run.batches) * options["num_iterations"], options["max_steps"]}
    if len(steps) > 1 or {size for x in groups for size in x.values()} != {options["num_generations"]}:
        return [bug("loop=counts", f"it made {len(run.models)} updates, on {groups}")], records
    if (
        max(map(len, run.batches))
        > options["per_device_train_batch_size"] * options["gradient_accumulation_steps"]
    ):
        raise NotImplementedError("it scored more completions than an update has")
    if run.scenario.evaluates and not run.has_evaluated:
        raise NotImplementedError("it did not evaluate")
    if run.scenario.resume_after and len(run.optimizers) == 1:
        raise NotImplementedError("it did not stop and make a new optimizer")

    faults = run.faults + (_faults_of_the_logs(run, records) if records else [])
    if len(set(map(frozenset, groups))) < len(groups):
        faults.append("data=repeated")
    if any(len(set(batch)) == len(x) for batch, x in zip(run.batches, groups, strict=True)):
        faults.append("sampler=identical")
    return [*map(bug, faults), *_judge(run, objective)], records


def _watch(train: Train, run: Watcher) -> Records:
    scenario = run.scenario
    with (
        tempfile.TemporaryDirectory() as model,
        tempfile.TemporaryDirectory() as output_dir,
        register_optimizer_step_pre_hook(run.before_step),
        register_optimizer_step_post_hook(run.after_step),
    ):
        save(run.start, model)
        job = Job(
            model=Path(model),
            output_dir=Path(output_dir),
            prompts=scenario.prompts("T"),
            eval_prompts=scenario.prompts("E")[:_EVAL_PROMPTS] if scenario.evaluates else [],
            reward=run.reward,
            options=scenario.options,
            resume_after=scenario.resume_after,
        )
        result = train(job)
    return result if isinstance(result, list) else []


def _faults_of_the_logs(run: Watcher, records: Records) -> list[str]:
    """Each batch's mean reward must be logged, and nothing else under that name. So must an evaluation's."""
    given = [np.nanmean([sample.reward for sample in batch]) for batch in run.batches]
    logged = np.array([x["reward"] for x in records if "reward" in x], dtype=float)
    evaluated = {x["eval_reward"] for x in records if "eval_reward" in x}
    if (logged > 1).any() or (run.has_evaluated and evaluated != {EVAL_REWARD}):
        return ["logs=mode"]
    is_close = np.isclose(logged[:, None], given, rtol=1e-3)
    return [] if is_close.any(0).all() and is_close.any(1).all() else ["logs=rewards"]


@torch.no_grad()
def _judge(run: Watcher, objective: Objective) -> Iterator[Finding]:
    """The findings of every update, and then those of the sampler."""
    options = run.scenario.options
    uses = options["num_iterations"]
    updates = []
    draws = []  # for each batch: its tokens, and their log-probs now, one batch ago and at the start
    for n, model in enumerate(run.models):
        norm = math.hypot(*(gradient_of(p).norm() for p in model.parameters()))
        if not 0 < norm < math.inf:
            yield bug("gradient=nan" if norm else "gradient=none")
            return
        reader = Reader(run.batches[n // uses], run.scenario)
        logps, hidden = reader.read(model)
        if n % uses == 0:  # the batch is new
            old = logps
            stale, _ = reader.read(run.models[max(n - uses, 0)])
            ref, _ = reader.read(run.models[0])
            draws.append((reader.drawn, logps, stale, ref))

        arrays = {"logps": logps, "old_logps": old, "sampler_logps": old, "ref_logps": ref}
        arrays = {name: reader.of_the_drawn(x) for name, x in arrays.items()}
        traces = [trace | arrays for trace in reader.traces(model, logps, hidden)]
        if not traces:
            yield bug(reader.misreading(model))
        else:
            is_clipped = math.isclose(norm, round(norm, 1), rel_tol=1e-4)  # a clip leaves a round norm
            fits = partial(reader.fits, model, logps, hidden, is_clipped)
            updates.append(
                Update(traces, fits, partial(reader.gives_all, model), reader.has_stopped, is_clipped)
            )
    # A clipped gradient can only be held to conventions that other updates have shown, so it waits for them.
    for update in sorted(updates, key=lambda update: update.is_clipped):
        yield from objective.judge(update, options)
    yield from map(bug, sampler_faults(*map(torch.cat, zip(*draws, strict=True))))
