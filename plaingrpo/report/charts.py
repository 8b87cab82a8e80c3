"""Which charts a page has, and each of them as an SVG image."""

import base64
import re
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from plaingrpo.report.curves import Records, Series, picture, series

_MOST_CHARTS = 60  # bounds the page's size, however many metrics a user logs
_SPLITS = {"training": "", "evaluation": "eval_", "evaluation, greedy": "eval_greedy_"}  # and their prefixes

_USUAL = {  # by their names in a training record: a title, and what it means
    "reward": ("Reward", "The mean over completions."),
    "frac_reward_zero_std": ("Tied groups", "The share whose rewards all tie. Those teach nothing."),
    "completions/mean_length": ("Completion length", "Tokens, with the stop token."),
    "entropy": ("Entropy", "Nats a token."),
    "kl": ("KL to the reference", "Nats a token."),
    "clip_ratio/region_mean": ("Clipping", "The share of tokens that were clipped."),
    "cispo_clip_ratio": ("Capped weights", "The share of tokens at CISPO's cap."),
    "tools/call_frequency": ("Tool calls", "In an episode."),
    "grad_norm": ("Gradient norm", "Before it is clipped."),
}
# The other names that a run logs by itself, each up to any / or @. A further name is the user's own.
_NOT_DRAWN = set(
    "step mode epoch num_tokens learning_rate loss reward_std reward_stderr greedy_reward turns pass "
    "frac_unscored frac_tokens_scored step_time sampling_time communication_time runtime samples_per_second "
    "steps_per_second completions clip_ratio rewards sampling dynamic_sampling tools".split()
)


class Chart(NamedTuple):
    title: str
    meaning: str
    svg: str  # in base64


@dataclass
class Charts:
    drawn: list[Chart] = field(default_factory=list)
    always_zero: list[str] = field(default_factory=list)  # the titles of charts that would show nothing
    beyond_limit: int = 0
    lacks_matplotlib: bool = False

    def add(self, title: str, meaning: str, curves: dict[str, Series], has_legend: bool) -> None:
        if not any(curves.values()):
            return
        if not any(any(values) for curve in curves.values() for values in curve.values()):
            self.always_zero.append(title)
        elif len(self.drawn) == _MOST_CHARTS:
            self.beyond_limit += 1
        else:
            try:
                svg = picture({"": curves}, has_legend)
                self.drawn.append(Chart(title, meaning, base64.b64encode(svg).decode()))
            except ImportError:
                self.lacks_matplotlib = True


def charts_of(arms: list[list[Records]]) -> Charts:
    """A lone arm's splits share a chart. Several arms get a chart for each split, and a colour each."""
    charts = Charts()
    for name, (title, meaning) in _metrics(_logged_names(arms)).items():
        if len(arms) == 1:
            curves = {split: series(arms[0], prefix + name) for split, prefix in _SPLITS.items()}
            charts.add(title, meaning, curves, has_legend=True)
            continue
        for split, prefix in _SPLITS.items():
            curves = {str(n): series(runs, prefix + name) for n, runs in enumerate(arms)}
            charts.add(f"{title}, {split}", meaning, curves, has_legend=False)
    return charts


def _metrics(names: list[str]) -> dict[str, tuple[str, str]]:
    """The usual metrics, each reward function's score if there are several, and the user's."""
    scores = {}
    own = {}
    for name in names:
        function = re.fullmatch("rewards/(.*)/mean", name)
        if function:
            scores[name] = (f"Reward: {function[1]}", "Its own score, before its weight.")
        elif name not in _USUAL and re.split("[/@]", name)[0] not in _NOT_DRAWN:
            own[name] = (name, "Logged by your own code.")
    return _USUAL | (scores if len(scores) > 1 else {}) | own


def _logged_names(arms: list[list[Records]]) -> list[str]:
    """As training would name them. Those of one among several held-out files are left out."""
    names: dict[str, None] = {}  # in order
    for runs in arms:
        for record in chain(*runs):
            prefix = "eval_" if record.get("mode") == "eval" else ""
            names |= dict.fromkeys(name.removeprefix(prefix) for name in record)
    # Such a file has every metric again, behind its label.
    labels = tuple(name.removesuffix("frac_unscored") for name in names if name.endswith("_frac_unscored"))
    return [name for name in names if not name.startswith(labels)]
