"""Talk to a model, a run folder or a checkpoint: `plaingrpo generate RUN ["a prompt" ...]`.

Each prompt is a task of one row, which goes through training's own `roll_out`.
"""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from plaingrpo import Json, UserError, Values
from plaingrpo.chat.messages import Prompt
from plaingrpo.checkpoints.model_folders import newest_state, open_checkpoint
from plaingrpo.collate import Completion
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.config import Config
from plaingrpo.config.checking import checked
from plaingrpo.console import say, warn, write
from plaingrpo.data.data import Data, Problem
from plaingrpo.episodes.tools import Toolbox
from plaingrpo.models.opening import Loaded, make_trainable, open_model
from plaingrpo.policy import Policy
from plaingrpo.program import refusals
from plaingrpo.rewards.functions import Finder
from plaingrpo.rewards.scoring import Scorer
from plaingrpo.run_folder import run_file
from plaingrpo.tasks.task import Functions, Task

# These come from the run that trained the model, unless a flag is given.
_OF_THE_RUN = [
    "system_prompt",
    "chat_template_kwargs",
    "image_splitting",
    "max_completion_length",
    "stop_strings",
    "max_turns",
]
_OF_THE_MODEL = ["model_revision", "chat_template_path", "chat_template", "device", "dtype"]
_FLAGS = [*_OF_THE_RUN, *_OF_THE_MODEL, "top_k", "top_p", "min_p", "seed", "tools"]
_ORDER = "--tools and --stop_strings take all the words that follow them, so give a prompt before those."


class _Conversation:
    """It goes on from the ids that were sampled, as an episode does in training."""

    def __init__(self, loaded: Loaded, cfg: Config, greedy: bool, is_chat: bool, images: list[str]) -> None:
        self._model, self._chat = loaded
        self._cfg = cfg
        self._greedy = greedy
        self._is_chat = is_chat
        self._images = images
        self._pictures = self._chat.pictures(images, Path())
        self._toolbox = None
        if cfg.tools:
            finder = Finder()
            self._toolbox = Toolbox([finder.find("tools", spec, {}) for spec in cfg.tools])
            self._toolbox.check_template(self._chat)
            self._chat = self._chat.with_tools(self._toolbox.schemas)
        self._last: Completion | None = None  # the model's last turn
        self.answered = 0  # prompts

    def answer(self, text: str, remembers: bool) -> Iterator[str]:
        """Yields the model's reply, and before it any tool calls and their results."""
        prompt = self._as_prompt(text)
        if remembers and self._is_chat and self._last:
            bridge = self._chat.bridge(self._last.ids[-1], [{"role": "user", "content": text}], is_chat=True)
            ids = self._last.prompt_ids + self._last.ids + bridge
        else:
            ids = self._chat.prompt_ids(prompt, self._images)
        room = self._chat.sizes.max_position_embeddings - len(ids)
        if room < 1:
            raise UserError(f"these {len(ids)} tokens fill the model's context: start anew")

        cfg = replace(self._cfg, max_completion_length=min(room, self._cfg.max_completion_length))
        data = Data("the conversation", self._chat, [Problem(ids, prompt, self._pictures)])
        task = Task(self._chat, cfg, data, Functions(Scorer([], cfg), tools=self._toolbox))
        self.answered += 1
        policy = Policy.of(self._model, cfg)
        with refusals():
            [rollout] = policy.roll_out(task, [0], f"{cfg.seed} {self.answered}", n=1, greedy=self._greedy)
        self._last = rollout.turns[-1]

        for turn in rollout.turns:
            yield self._chat.decode(turn.ids)
            if turn.finish_reason == "length":
                say(f"(cut off after {len(turn.ids)} tokens: see --max_completion_length)")
            for message in turn.replies:
                yield f"[{message['name']}] {message['content']}"
        if self._toolbox and len(rollout.turns) == cfg.max_turns:
            say("(that was the last turn, whose calls are not run: see --max_turns)")

    def _as_prompt(self, text: str) -> Prompt:
        system = self._cfg.system_prompt
        if not self._is_chat:
            return f"{system}\n\n{text}" if system else text
        question = {"role": "user", "content": text}
        return [{"role": "system", "content": system}, question] if system else [question]


def _run_of(path: Path) -> Json:
    """The config.json of the run that this folder is, or lies in. Empty if there is none."""
    for folder in (path, path.parent):
        if path.is_dir() and run_file.is_run(folder):
            return run_file.read_run(folder)
    return {}


def _open(path: Path, cfg: Config, options: Values) -> Loaded:
    """A run folder stands for its final/, or else its newest checkpoint."""
    if run_file.is_run(path):
        path = newest_state(path)
        cfg = replace(cfg, model=str(path))
    if (path / "state.json").is_file():
        return open_checkpoint(path, options)
    loaded = open_model(cfg)
    make_trainable(loaded.model, cfg)  # it sets the precision
    return loaded


def _start(flags: Values) -> _Conversation:
    options = checked(Config, {name: flags[name] for name in _FLAGS if name in flags})
    path = Path(flags["source"]).expanduser().absolute()
    run = _run_of(path)
    of_the_run = {name: run[name] for name in _OF_THE_RUN if name in run}
    cfg = Config(**of_the_run | options, model=flags["source"], temperature=flags["temperature"] or 1.0)
    model, chat = _open(path, cfg, options)

    inputs = run.get("inputs", {})
    if "stop_ids" in inputs:
        chat = chat.with_stop_ids(inputs["stop_ids"])
    if inputs.get("tools") and not cfg.tools:  # a folder's code is never run unasked
        warn(f"the run had tools ({', '.join(inputs['tools'])}). Give them with --tools.")
    is_chat = bool(inputs.get("is_chat", chat.has_chats) or cfg.tools) and not flags["raw"]
    return _Conversation(Loaded(model, chat), cfg, flags["temperature"] == 0, is_chat, flags["image"])


def _typed_lines() -> Iterator[str]:
    """Those that are not blank."""
    if sys.stdin.isatty():
        say("Type a message and press Enter. Ctrl-D or Ctrl-C ends the chat.")
    return (line.rstrip("\r\n") for line in sys.stdin if line.strip())


def _talk(flags: Values) -> Iterator[str]:
    prompts = flags["prompts"] + flags["prompt"]
    if not flags["temperature"] >= 0:  # NaN too
        raise UserError("--temperature must be at least 0")
    if not all(prompt.strip() for prompt in prompts):
        raise UserError("a prompt must not be empty")
    conversation = _start(flags)
    for text in prompts or _typed_lines():
        valid_text = text.encode(errors="replace").decode()  # a terminal may send bytes that are no UTF-8
        yield from conversation.answer(valid_text, remembers=not prompts)
    if not conversation.answered and not sys.stdin.isatty():
        raise UserError(f"there is no prompt, as an argument or on standard input. {_ORDER}")


def _command() -> None:
    parser = Parser(prog="plaingrpo generate", description="Talk to a model.", epilog=_ORDER)
    parser.add_argument("source", help="a model folder or hub name, a run folder, or a checkpoint")
    parser.add_argument(
        "prompts", nargs="*", default=[], help="each is answered by itself; with none, it chats"
    )
    parser.add_argument("--prompt", action="append", default=[], help="the same, as a flag")
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        help="0, the default, is greedy, and ignores top_k and top_p",
    )
    parser.add_argument("--raw", action="store_true", help="continue the text, with no chat template")
    parser.add_argument("--image", action="append", default=[], help="a file to show with the prompt")
    parser.add_options(_FLAGS)
    flags = parser.flags()
    output = sys.stdout
    with redirect_stdout(sys.stderr):  # the output holds only replies
        for line in _talk(flags):
            write(line, output)


if __name__ == "__main__":
    with exit_status():
        _command()
