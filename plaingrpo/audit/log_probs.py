"""Recomputes a trace's log-probs from its token ids, rightly and in the usual wrong ways."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.audit.catalogue import BUG, CONVENTION, WIRING
from plaingrpo.audit.compare import UNEXPLAINED, alternatives, difference
from plaingrpo.audit.figures import share
from plaingrpo.audit.step import Step
from plaingrpo.audit.tolerances import Expected
from plaingrpo.audit.verdict import Finding, Outcome, differs
from plaingrpo.chat.chat import Chat
from plaingrpo.model import KVCache, Transformer
from plaingrpo.models.hub import open_source
from plaingrpo.models.weights import load_model

_USUAL_TEMPERATURES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.1, 1.2, 1.5, 2)
_USUAL_PACK_SIZES = (2, 4, 8, 16)


class _Way(NamedTuple):
    """One way to score the completions."""

    prompts: list[list[int]]
    temperature: float
    faults: str = ""  # their names
    shift: int = 0  # of the positions that predict the tokens
    pack_size: int = 1
    restarts: bool = False  # the positions in a pack begin anew with each sequence

    def texts(self) -> dict[str, str]:
        return {name: WIRING[f"logps={name}"].format(self.temperature) for name in self.faults.split()}


class _Leaking(Transformer):
    """Every token sees all tokens before it in the pack."""

    def _visible(self, position_ids: Tensor, attention_mask: Tensor, cache: KVCache | None) -> Tensor:
        T = position_ids.shape[1]
        return torch.ones(1, T, T, dtype=torch.bool).tril()


@torch.no_grad()
def model_outcomes(step: Step, model: str, temperature: float) -> list[Outcome]:
    scorer = _Scorer(step, model)
    outcomes = [scorer.outcome(_Way(scorer.prompts, temperature))]
    doubled = [n for n, prompt in enumerate(scorer.prompts) if prompt[:2] == [scorer.bos, scorer.bos]]
    if doubled:
        text = "BOS is doubled: do both the chat template and the tokenizer add one?"
        finding = Finding("prompt_ids=two_bos", BUG, text, len(doubled) / len(scorer.prompts))
        outcomes.append(differs("prompt_ids", finding, f"prompt {doubled[0]} starts with two BOS tokens"))
    return outcomes


class _Scorer:
    """A model in float64, and the trace's sequences."""

    def __init__(self, step: Step, name: str) -> None:
        trace = step.trace
        source = open_source(name)
        for array in ("prompt_ids", "prompt_mask", "completion_ids"):
            if array not in trace:
                raise UserError(f"--model needs token ids, and the trace lacks the array {array}")
        self._step = step
        self._model = load_model(source, torch.float64, torch.device("cpu"))
        with torch.device("meta"):
            self._leaking = _Leaking(self._model.config)
        self._leaking.load_state_dict(self._model.state_dict(), strict=False, assign=True)  # without a tower
        self.bos = Chat(source).token_id("bos_token")
        if self.bos is None:
            self.bos = source.config.get("bos_token_id")
        # Rounding builds up over a network's layers, and transformers keeps its norms in float32 at best.
        self._error = min(0.1, max(3e-4, 25 * step.error_of("logps")))

        self.prompts: list[list[int]] = []
        self._completions: list[list[int]] = []
        for n, mask in enumerate(step.mask):
            end = int(mask.nonzero().max()) + 1 if mask.any() else 0
            prompt = trace["prompt_ids"][n][trace["prompt_mask"][n]].long().tolist()
            completion = trace["completion_ids"][n, :end].long().tolist()
            if not prompt or not self._in_vocabulary([prompt, completion]):
                raise UserError(f"sequence {n} has an empty prompt, or an id outside the model's vocabulary")
            if len(prompt) + end > self._model.config.max_position_embeddings:
                raise UserError(f"sequence {n} is longer than the model's context")
            self.prompts.append(prompt)
            self._completions.append(completion)

    def _in_vocabulary(self, sequences: list[list[int]]) -> bool:
        return all(token in range(self._model.config.vocab_size) for token in chain(*sequences))

    def outcome(self, right: _Way) -> Outcome:
        expected = self._expected(torch.stack(list(self._scores(right))))
        line = difference(self._step, "logps", expected)
        if not line:
            return Outcome("logps", ["logps: agrees"])
        size = share(expected.value - self._step.actual("logps"), expected.value)
        for ways in self._wrong_ways(right):
            found = [way.texts() for way in ways if self._in_vocabulary(way.prompts) and self._fits(way)]
            if found:
                findings = [
                    Finding(f"logps={name}", CONVENTION if name == "temperature" else BUG, text, size)
                    for name, text in found[0].items()
                ]
                causes = ["; and ".join(texts.values()) for texts in found]
                return Outcome("logps", [line, *alternatives(causes)], findings, causes)
        return Outcome("logps", [line, UNEXPLAINED], explained=False)

    def _expected(self, logps: Tensor) -> Expected:
        tolerance = self._error * (1 + logps.abs() / 4)
        return Expected(logps, tolerance, tolerance)

    def _fits(self, way: _Way) -> bool:
        pairs = zip(self._scores(way), self._step.actual("logps"), strict=True)
        return all((self._expected(ours).excess(theirs) <= 1).all() for ours, theirs in pairs)

    def _wrong_ways(self, right: _Way) -> Iterator[list[_Way]]:
        """Lists of ways that are equally likely, the likeliest first."""
        of_inputs = [
            right._replace(faults="unshifted", shift=1),
            right._replace(faults="shifted_twice", shift=-1),
            right._replace(faults="padding", prompts=self._step.trace["prompt_ids"].long().tolist()),
        ]
        if self.bos is not None:
            of_inputs.append(
                right._replace(faults="extra_bos", prompts=[[self.bos, *x] for x in self.prompts])
            )
        if all(prompt[0] == self.bos and len(prompt) > 1 for prompt in self.prompts):
            of_inputs.append(right._replace(faults="no_bos", prompts=[x[1:] for x in self.prompts]))
        temperatures = dict.fromkeys(_USUAL_TEMPERATURES, "temperature")
        temperatures |= {right.temperature**2: "temperature_twice", 1: "no_temperature"}
        yield of_inputs + [right._replace(faults=name, temperature=x) for x, name in temperatures.items()]

        for size in (len(self.prompts), *_USUAL_PACK_SIZES):
            for restarts in (True, False):
                yield [right._replace(faults="leakage", pack_size=size, restarts=restarts)]
        yield [way._replace(faults=f"{way.faults} no_temperature", temperature=1) for way in of_inputs]

    def _scores(self, way: _Way) -> Iterator[Tensor]:
        """Each completion's log-probs [T]. They are computed on demand, so a wrong way ends at the first."""
        sequences = [prompt + ids for prompt, ids in zip(way.prompts, self._completions, strict=True)]
        model = self._leaking if way.pack_size > 1 else self._model
        for start in range(0, len(sequences), way.pack_size):
            pack = sequences[start : start + way.pack_size]
            lengths = [len(sequence) for sequence in pack]
            runs = lengths if way.restarts else [sum(lengths)]
            positions = torch.cat([torch.arange(length) for length in runs])
            states = model(torch.tensor([list(chain(*pack))]), positions[None])[0]
            for n, hidden in enumerate(states.split(lengths), start):
                targets = torch.tensor(self._completions[n], dtype=torch.long)
                predictors = torch.arange(len(way.prompts[n]), len(hidden)) - 1 + way.shift
                logps, _ = self._model.logps(hidden[predictors.clamp(min=0)], targets, way.temperature)
                mask = self._step.mask[n]
                yield torch.nn.functional.pad(logps, (0, len(mask) - len(logps))).where(mask, 0)
