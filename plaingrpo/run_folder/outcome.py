"""Did the run learn? What its logs say of that, for the summary and the report alike."""

import statistics
from itertools import islice
from pathlib import Path

from plaingrpo import Json
from plaingrpo.console import count
from plaingrpo.run_folder import log_files
from plaingrpo.run_folder.run_file import read_run

_EXAMPLES = 4  # held-out questions
# If fewer rows have changed, chance moves them all the same way more often than a 95% interval allows.
_FEWEST_CHANGED = 6
_NOT_HELD_OUT = (
    "Nothing was held out, so this run cannot tell whether the model got better. To find out, put new "
    "questions in a file, and evaluate this model and the one that it began as, each with --model FOLDER "
    "--eval_file FILE --max_steps 0. Next time, give --eval_holdout 0.2."
)


def standard_error(values: list[float]) -> float:
    """Of their mean."""
    return statistics.stdev(values) / len(values) ** 0.5 if len(values) > 1 else float("nan")


def verdict(changes: list[float]) -> str:
    """From each row's change in mean reward. Pairing by row cancels how hard each question is."""
    rows = len(changes)
    changed = sum(map(bool, changes))
    if rows < _FEWEST_CHANGED:
        return f"too close to tell, on only {count(rows, 'row')}"
    mean = statistics.fmean(changes)
    students_t = 1.96 + 2.4 / (rows - 2)  # within 0.5% of its 97.5% point
    margin = students_t * standard_error(changes)
    word = "better" if mean > 0 else "worse"
    if abs(mean) <= margin or changed < _FEWEST_CHANGED:
        word = "too close to tell"
    interval = f"95% interval {mean - margin:+.3f} to {mean + margin:+.3f}"
    return f"{word}. The sampled reward changed by {mean:+.3f} ({interval}), in {changed} of {rows} rows"


def best_metric(run: Json) -> str:
    """The name, in a record, of --metric_for_best_model."""
    name = run["metric_for_best_model"] or "reward"
    return "eval_" + name.removeprefix("eval_")


def best_step(folder: Path) -> int | None:
    """Under --load_best_model_at_end, the update after which the evaluation was best. The first of equals."""
    run = read_run(folder)
    if not run.get("load_best_model_at_end"):
        return None
    name = best_metric(run)
    values = _values(log_files.comparable(folder), name)
    values.pop(0, None)  # the start has no checkpoint
    is_greater = not name.endswith("loss") if run["greater_is_better"] is None else run["greater_is_better"]
    best = max if is_greater else min
    return best(values, key=values.__getitem__, default=None)


def _values(records: list[Json], name: str) -> dict[int, float]:
    return {record["step"]: record[name] for record in records if isinstance(record.get(name), int | float)}


class Outcome:
    """It compares the first evaluation with that of the model in final/, or else with the latest."""

    def __init__(self, folder: Path) -> None:
        inputs = read_run(folder)["inputs"]
        self._is_held_out = inputs.get("eval_data") and inputs.get("is_held_out", True)
        self._rollouts = log_files.Rollouts(folder, "eval")
        best = best_step(folder)
        records = [x for x in log_files.comparable(folder) if not best or x["step"] <= best]
        self.lines = self._rewards(records)
        self.examples: list[list[str]] = []  # a question, and its answers before and after

        since = log_files.scored_since(folder)
        if since:
            self.lines.append(f"The rewards changed after update {since - 1}, so these count from there.")
        steps = [x["step"] for x in records if x["mode"] == "eval" and x["step"] in self._rollouts.offsets]
        if len(steps) > 1:
            self._compare(steps[0], steps[-1])
        if not self._is_held_out and _values(records, "reward"):
            self.lines.append(_NOT_HELD_OUT)
        if best:
            self.lines.append(
                f"That is the best checkpoint, from update {best}. It was chosen on these rows, which "
                "flatters its score: test it on others."
            )

    def _rewards(self, records: list[Json]) -> list[str]:
        words = "Evaluation reward" if self._is_held_out else "Reward on the training rows"
        titles = {"reward": "Training reward", "eval_reward": f"{words}, sampled"}
        titles["eval_greedy_reward"] = f"{words}, greedy"
        for step in islice(self._rollouts.offsets, 1):
            files = [group["file"] for group in self._rollouts.groups(step) if "file" in group]
            titles |= {f"eval_{file}_reward": f"{words}, sampled, on {file}" for file in files}
        lines = []
        for name, title in titles.items():
            shown = [f"{value:.3f}" for value in _values(records, name).values()]
            del shown[1:-1]
            if shown:
                lines.append(f"{title}: {' -> '.join(shown)}")
        return lines

    def _compare(self, first: int, last: int) -> None:
        changes = []
        shown: list[tuple[Json, Json]] = []
        for pair in zip(self._rollouts.groups(first), self._rollouts.groups(last), strict=False):
            before, after = ([x for x in group["rewards"] if x is not None] for group in pair)
            if before and after:
                changes.append(statistics.mean(after) - statistics.mean(before))
            if len(shown) < _EXAMPLES:
                shown.append(pair)
        if self._is_held_out:
            self.lines.append(f"Verdict: {verdict(changes)}.")
        # The lines that all prompts share are the chat template's, and would crowd the question out.
        prompts = [group["prompt"].splitlines() for group, _ in shown]
        for lines, pair in zip(prompts, shown, strict=True):
            own = [line for line in lines if not all(line in other for other in prompts)]
            self.examples.append(["\n".join(own or lines), *map(_first_answer, pair)])


def _first_answer(group: Json) -> str:
    text = group["completions"][0]
    for turn in log_files.turns_of(group, 0)[1:]:
        text += f" [{turn['message']}] {turn['completion']}"
    reward = "unscored" if group["rewards"][0] is None else f"{group['rewards'][0]:g}"
    return f"{text}  (reward {reward})"
