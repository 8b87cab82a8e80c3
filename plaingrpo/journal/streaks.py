"""Notices a run that cannot learn, because its groups keep tying or its answers are cut off."""

from dataclasses import dataclass

from plaingrpo.collate import Rollout, groups_of

_NEARLY_ALL = 0.9  # of the answers: if so many are cut off, the rest teach little
# A shorter streak may be chance.
_MANY_GENERATIONS = 3
_MANY_GROUPS = 16


@dataclass
class Streaks:
    """Counts the generation batches in a row that taught nothing."""

    seen: int = 0  # generation batches in the run so far
    generations: int = 0  # in the streak
    groups: int = 0  # in the streak
    best: float | None = None  # the highest reward in any batch that did not tie
    said: bool = False

    def add(self, rollouts: list[Rollout], metrics: dict[str, float], in_run: int) -> str | None:
        """Count one of the run's `in_run` generation batches. Once, returns why the run cannot learn."""
        groups = groups_of(rollouts)
        tied = all(len(set(_rewards(group))) < 2 for group in groups)
        if not tied:
            best = max(_rewards(rollouts))
            self.best = best if self.best is None else max(self.best, best)
        is_solved = self.best is not None and metrics["reward"] >= self.best  # then ties are no trouble
        is_stuck = (tied and not is_solved) or metrics["completions/clipped_ratio"] >= _NEARLY_ALL

        self.seen += 1
        self.generations = self.generations + 1 if is_stuck else 0
        self.groups = self.groups + len(groups) if is_stuck else 0
        is_long = self.generations >= _MANY_GENERATIONS and self.groups >= _MANY_GROUPS
        is_whole_run = self.generations == self.seen and self.seen >= in_run
        if self.said or not (is_long or is_whole_run):
            return None
        self.said = True
        return _reason(tied, metrics)


def _rewards(rollouts: list[Rollout]) -> list[float]:
    return [rollout.reward for rollout in rollouts if rollout.reward is not None]


def _reason(tied: bool, metrics: dict[str, float]) -> str:
    cut_off = metrics["completions/clipped_ratio"]
    if cut_off > 0.5:
        effect = "every group ties, so the run cannot learn" if tied else "the run cannot learn to finish"
        return f"{cut_off:.0%} of the answers are cut off, and {effect}. Raise --max_completion_length."
    if metrics["frac_unscored"] == 1:
        return "the reward returns None for every answer, so the run cannot learn. Check the answer column."
    return (
        f"every group ties (mean reward {metrics['reward']:.3g}), so all advantages are 0 and the run cannot "
        "learn. Check the rewards in rollouts.jsonl, or try easier data or more --num_generations."
    )
