"""A task: rows of data, with the functions that answer and judge the model."""

import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from plaingrpo import Json, rewards
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.messages import Messages
from plaingrpo.chat.omissions import Omissions
from plaingrpo.chat.template import after_any_reply
from plaingrpo.collate import Rollout
from plaingrpo.config import Config
from plaingrpo.console import write
from plaingrpo.data.data import Data
from plaingrpo.data.demonstrations import Demonstrations
from plaingrpo.edits import refuse_edits
from plaingrpo.episodes import environment
from plaingrpo.episodes.tools import Toolbox
from plaingrpo.rewards.functions import Function
from plaingrpo.rewards.scoring import Scorer
from plaingrpo.rewards.transcripts import CALLS, FAILURES, begins_in_thought
from plaingrpo.tasks import built_in

# With any of these, the prompts of --task sort are no longer those of grpo.py.
_CHANGE_THE_PROMPTS = (
    "model eval_file replay prompt_column answer_column prompt_template system_prompt "
    "max_prompt_length env tools"
).split()


@dataclass
class Functions:
    """The user's functions, which a run's tasks share."""

    scorer: Scorer
    env: Function | None = None
    tools: Toolbox | None = None
    compute_metrics: Function | None = None
    digests: dict[str, str] = field(default_factory=dict)  # of the files that they came from
    arguments: list[str] = field(default_factory=list)  # the names of those that were given to `train`
    notes: set[str] = field(default_factory=set)  # those about them that were printed


@dataclass(repr=False)  # a repr would hold all of the data
class Task:
    """Prompts, with the rewards and the environment that go with them. `open_tasks` makes one."""

    chat: Chat
    _cfg: Config
    data: Data
    functions: Functions
    warm_up_data: Demonstrations | Data | None = None  # the user's, or the rows of a built-in task
    label: str = ""  # in the names of its metrics, if it is one of several held-out tasks
    is_for_evaluation: bool = False

    def __post_init__(self) -> None:
        self.stop_ids = self.chat.stop_ids
        self._omissions = Omissions()
        self._plain = self._as_in_grpo_py()
        self.rows: Sequence[int] = self._plain.rows if self._plain else range(len(self.data))

    def _as_in_grpo_py(self) -> Any:
        """The Task of grpo.py, if this is its sort task. That one then makes the prompts and the rewards."""
        cfg = self._cfg
        functions = list(self.functions.scorer.functions.values())
        is_changed = self.functions.arguments or any(getattr(cfg, name) for name in _CHANGE_THE_PROMPTS)
        if cfg.task == "sort" and functions == [rewards.exact] and not is_changed:
            task = cfg.program.module.sort_tasks()[self.is_for_evaluation and not cfg.eval_holdout]
            return replace(task, prompts=[problem.prompt for problem in self.data])
        if functions:
            replaced = ["Task.prompt", "Task.reward_of"] + ["sort_reward"] * (cfg.task == "sort")
            refuse_edits(cfg, replaced, "a task from flags", "Give plain --task sort")
        return None

    def with_rows(self, rows: Sequence[int]) -> "Task":
        part = copy(self)
        part.rows = rows
        return part

    def __len__(self) -> int:
        return len(self.data)

    @property
    def has_episodes(self) -> bool:
        return bool(self._cfg.env or self.functions.env or self.functions.tools)

    def demonstrations(self) -> Demonstrations | list[list[Json]]:
        """The examples for each step of the warm-up: from --sft_file, or a tiny task's own, or none."""
        if isinstance(self.warm_up_data, Demonstrations):
            return self.warm_up_data
        if not self.warm_up_data:
            return []
        cfg = self._cfg
        task = built_in.task_of(cfg)
        steps = task.warm_up()[0] if cfg.sft_steps is None else cfg.sft_steps
        return task.examples(self.warm_up_data, steps, cfg.seed)

    def prompt(self, rollout: Rollout) -> list[int]:
        """The ids that a rollout's next turn continues. Sampled ids are never tokenised again."""
        if self._plain:
            return self._plain.prompt(rollout)
        problem = self.data[rollout.row]
        if not rollout.turns:
            return list(problem.ids)
        chat = self.chat.with_template(problem.template or self.chat.template)
        turn = rollout.turns[-1]
        is_chat = isinstance(problem.prompt, list)
        if is_chat:
            self._omissions.check(chat.template, after_any_reply(turn.replies))
        return turn.prompt_ids + turn.ids + chat.bridge(turn.ids[-1], turn.replies, is_chat)

    def images(self, rows: list[int]) -> dict[str, list[Tensor]]:
        """The image arguments of `sample` and `log_probs` for these rows: none, if they have no images."""
        return self.data.images(rows)

    def scores(self, rollouts: list[Rollout], trainer_state: Any = None) -> list[dict[str, float | None]]:
        """Call the reward functions. Returns each one's score for each rollout."""
        if self._plain:
            return [{"exact": self._plain.reward_of(rollout)} for rollout in rollouts]
        state = trainer_state or SimpleNamespace(global_step=0, max_steps=0, epoch=0.0)
        return self.functions.scorer(rollouts, self.data, state)

    def reward_of(self, rollout: Rollout) -> float | None:
        """The weighted sum of its scores, or None if no reward function gave one."""
        rollout.scores = rollout.scores or self.scores([rollout])[0]
        weights = self._cfg.reward_weights or [1.0] * len(rollout.scores)
        pairs = zip(weights, rollout.scores.values(), strict=True)
        given = [weight * score for weight, score in pairs if score is not None]
        return sum(given) if given else None

    def ask_environment(self, rollout: Rollout) -> bool:
        """Store the tools' or else the environment's reply to the last turn. Returns whether there is one."""
        if self.functions.tools:
            rollout.metrics.setdefault(FAILURES, [])
            rollout.metrics.setdefault(CALLS, [0])
        turn = rollout.turns[-1]
        turn.replies = []
        if len(rollout.turns) >= self._cfg.max_turns:
            return False

        if self.functions.tools:
            turn.replies = self._run_calls(rollout, self.functions.tools)
        if self.functions.env and not turn.replies:
            turn.replies = environment.ask(self.functions.env, rollout, self.data)

        obstacle = self._obstacle(rollout) if turn.replies else None
        if obstacle:
            turn.replies = []
            self._note(f"an episode ended early, since {obstacle}.")
        return bool(turn.replies)

    def _run_calls(self, rollout: Rollout, tools: Toolbox) -> Messages:
        text = self.chat.decode(rollout.turns[-1].ids)
        in_thought = begins_in_thought(rollout, len(rollout.turns) - 1, self.chat)
        messages, failed = tools.answer(text, in_thought)
        rollout.metrics[FAILURES] += failed
        rollout.metrics[CALLS][0] += len(messages)
        for error in tools.first_errors.values():
            self._note(error)
        return messages

    def _obstacle(self, rollout: Rollout) -> str | None:
        """Why there can be no turn after these replies. Their size is checked before they are tokenised."""
        if environment.length_of(rollout.turns[-1].replies) > environment.LONGEST_REPLY:
            return f"a tool or the environment sent more than {environment.LONGEST_REPLY:,} characters"
        context = self.chat.sizes.max_position_embeddings
        if len(self.prompt(rollout)) + self._cfg.max_completion_length > context:
            return f"another turn would not fit the context of {context}"
        return None

    def _note(self, text: str) -> None:
        """As `warn`, but once, and from any rank: each sees only its own episodes."""
        if text not in self.functions.notes:
            self.functions.notes.add(text)
            write(f"Note: {text}", sys.stdout)
