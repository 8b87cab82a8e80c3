"""Recomputes a trace's log-probs from its token ids, rightly and in the usual wrong ways."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from plaingrpo import UserError
from plaingrpo.audit.catalogue import BUG, CONVENTION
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

# Each completion's log-probs in turn. They are computed on demand, so a wrong guess ends at the first.
_Logps = Iterator[Tensor]


class _Fault(NamedTuple):
    name: str
    text: str


_NO_TEMPERATURE = _Fault("no_temperature", "the temperature is missing from the log-probs")


@torch.no_grad()
def model_outcomes(step: Step, model: str, temperature: float) -> list[Outcome]:
    scorer = _Scorer(step, model, temperature)
    outcomes = [_logps_outcome(step, scorer)]
    doubled = [n for n, prompt in enumerate(scorer.prompts) if prompt[:2] == [scorer.bos, scorer.bos]]
    if doubled:
        text = "BOS is doubled: do both the chat template and the tokenizer add one?"
        finding = Finding("prompt_ids=two_bos", BUG, text, len(doubled) / len(scorer.prompts))
        outcomes.append(differs("prompt_ids", finding, f"prompt {doubled[0]} starts with two BOS tokens"))
    return outcomes


def _logps_outcome(step: Step, scorer: "_Scorer") -> Outcome:
    expected = scorer.expected()
    line = difference(step, "logps", expected)
    if not line:
        return Outcome("logps", ["logps: agrees"])
    explanations = scorer.explanations()
    if not explanations:
        return Outcome("logps", [line, UNEXPLAINED], explained=False)
    size = share(expected.value - step.actual("logps"), expected.value)
    findings = [
        Finding(f"logps={name}", CONVENTION if name == "temperature" else BUG, text, size)
        for name, text in explanations[0]
    ]
    causes = ["; and ".join(fault.text for fault in faults) for faults in explanations]
    return Outcome("logps", [line, *alternatives(causes)], findings, causes)


class _Leaking(Transformer):
    """Every token sees all tokens before it in the pack."""

    def _visible(self, position_ids: Tensor, attention_mask: Tensor, cache: KVCache | None) -> Tensor:
        T = position_ids.shape[1]
        return torch.ones(1, T, T, dtype=torch.bool).tril()


class _Scorer:
    """A model in float64, and the trace's sequences."""

    def __init__(self, step: Step, name: str, temperature: float) -> None:
        trace = step.trace
        source = open_source(name)
        for array in ("prompt_ids", "prompt_mask", "completion_ids"):
            if array not in trace:
                raise UserError(f"--model needs token ids, and the trace lacks the array {array}")
        self._step = step
        self._temperature = temperature
        self._model = load_model(source, torch.float64, torch.device("cpu"))
        self.bos = Chat(source).token_id("bos_token")
        if self.bos is None:
            self.bos = source.json("config.json").get("bos_token_id")

        self._padded_prompts: list[list[int]] = trace["prompt_ids"].long().tolist()
        self.prompts: list[list[int]] = []
        self._completions: list[list[int]] = []
        for n, mask in enumerate(step.mask):
            end = int(mask.nonzero().max()) + 1 if mask.any() else 0
            self.prompts.append(trace["prompt_ids"][n][trace["prompt_mask"][n]].long().tolist())
            self._completions.append(trace["completion_ids"][n, :end].long().tolist())
            self._check_sequence(n)
        self._right = self._scoring(self.prompts)
        # Rounding builds up over a network's layers, and transformers keeps its norms in float32 at best.
        self._error = min(0.1, max(3e-4, 25 * step.error_of("logps")))

    def _check_sequence(self, n: int) -> None:
        sequence = self.prompts[n] + self._completions[n]
        config = self._model.config
        if not self.prompts[n] or not self._in_vocabulary(sequence):
            raise UserError(
                f"sequence {n} has an empty prompt, or an id outside 0 to {config.vocab_size - 1}"
            )
        if len(sequence) > config.max_position_embeddings:
            raise UserError(f"sequence {n} is longer than the model's context")

    def _in_vocabulary(self, ids: list[int]) -> bool:
        return all(0 <= token < self._model.config.vocab_size for token in ids)

    def _tolerance(self, logps: Tensor) -> Tensor:
        return self._error * (1 + logps.abs() / 4)

    def expected(self) -> Expected:
        logps = torch.zeros_like(self._step.tokens.logps)
        for n, values in enumerate(self._right(self._temperature)):
            logps[n, : len(values)] = values
        return Expected(logps.where(self._step.mask, 0), self._tolerance(logps), self._tolerance(logps))

    def explanations(self) -> list[list[_Fault]]:
        """Each set of faults that gives the trace's log-probs."""
        temperature = self._temperature
        of_inputs = self._faults_of_inputs()
        found = [[fault] for fault, score in of_inputs.items() if self._fits(score(temperature))]
        for other, fault in self._faults_of_temperature().items():
            if other != temperature and self._fits(self._right(other)):
                found.append([fault])
        if not found and self._leaks():
            text = "packed sequences attend to each other: there is leakage across their boundaries"
            found = [[_Fault("leakage", text)]]
        if not found and temperature != 1:
            found = [[fault, _NO_TEMPERATURE] for fault, score in of_inputs.items() if self._fits(score(1))]
        return found

    def _fits(self, logps: _Logps) -> bool:
        for n, values in enumerate(logps):
            actual = self._step.tokens.logps[n, : len(values)]
            mask = self._step.mask[n, : len(values)]
            is_close = (actual - values).abs() <= self._tolerance(values)
            if not is_close[mask].all():
                return False
        return True

    # ------------------------------------------------------------------------ the wrong ways

    def _faults_of_inputs(self) -> dict[_Fault, Callable[[float], _Logps]]:
        """Each with the function that gives its log-probs at a temperature."""
        early = "the targets are shifted by one: each token is scored at its own position"
        late = "the targets are shifted by one too many"
        faults: dict[_Fault, Callable[[float], _Logps]] = {
            _Fault("unshifted", early): partial(self._right, shift=1),
            _Fault("shifted_twice", late): partial(self._right, shift=-1),
        }
        if all(self._in_vocabulary(prompt) for prompt in self._padded_prompts):
            text = "the prompts' padding is attended to: is the attention mask passed?"
            faults[_Fault("padding", text)] = self._scoring(self._padded_prompts)
        if self.bos is None or not self._in_vocabulary([self.bos]):
            return faults

        has_bos = all(prompt[0] == self.bos and len(prompt) > 1 for prompt in self.prompts)
        text = "BOS is doubled" if has_bos else "there is an extra BOS, doubled or not in prompt_ids"
        faults[_Fault("extra_bos", text)] = self._scoring([[self.bos, *prompt] for prompt in self.prompts])
        if has_bos:
            faults[_Fault("no_bos", "BOS is missing")] = self._scoring(
                [prompt[1:] for prompt in self.prompts]
            )
        return faults

    def _faults_of_temperature(self) -> dict[float, _Fault]:
        faults = {}
        for usual in _USUAL_TEMPERATURES:
            faults[usual] = _Fault("temperature", f"the log-probs match with --temperature {usual}")
        squared = self._temperature * self._temperature
        faults[squared] = _Fault("temperature_twice", "the temperature is applied twice")
        faults[1] = _NO_TEMPERATURE
        return faults

    def _leaks(self) -> bool:
        with torch.device("meta"):
            leaking = _Leaking(self._model.config)
        leaking.vision = self._model.vision
        leaking.load_state_dict(self._model.state_dict(), assign=True)
        N = len(self.prompts)
        for size in sorted({N, *_USUAL_PACK_SIZES}, reverse=True):
            for restart in (True, False):
                if 1 < size <= N and self._fits(self._packed(leaking, size, restart)):
                    return True
        return False

    # ------------------------------------------------------------------------ scoring

    def _scoring(self, prompts: list[list[int]]) -> Callable[..., _Logps]:
        """A function that scores the completions after these prompts. The model reads each sequence once."""

        @cache
        def hidden(n: int) -> Tensor:
            states: Tensor = self._model(torch.tensor([prompts[n] + self._completions[n]]))[0]
            return states

        def score(temperature: float, shift: int = 0) -> _Logps:
            return (self._logps(n, hidden(n), temperature, shift) for n in range(len(prompts)))

        return score

    def _packed(self, model: Transformer, size: int, restart: bool) -> _Logps:
        """From packs of `size` sequences, whose positions restart with each or run on."""
        sequences = [prompt + ids for prompt, ids in zip(self.prompts, self._completions, strict=True)]
        for start in range(0, len(sequences), size):
            pack = sequences[start : start + size]
            lengths = [len(sequence) for sequence in pack]
            positions = torch.arange(sum(lengths))
            if restart:
                positions = torch.cat([torch.arange(length) for length in lengths])
            states = model(torch.tensor([list(chain(*pack))]), positions[None])[0]
            for n, hidden in enumerate(states.split(lengths), start):
                yield self._logps(n, hidden, self._temperature)

    def _logps(self, n: int, hidden: Tensor, temperature: float, shift: int = 0) -> Tensor:
        """Of completion n, from hidden states that end with its last token's."""
        targets = torch.tensor(self._completions[n], dtype=torch.long)
        own_places = torch.arange(len(hidden) - len(targets), len(hidden))
        predictors = (own_places - 1 + shift).clamp(min=0)
        logps, _ = self._model.logps(hidden[predictors], targets, temperature)
        return logps
