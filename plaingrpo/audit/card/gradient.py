"""From the gradient of a trainer's weights back to that of its log-probs, which is what a trace holds.

A GRPO loss depends on the model only through the sampled tokens' log-probs, so its gradient is Σ c ∇log π,
with one number c for each token. The output layer alone has many more weights than a batch has tokens. So
least squares finds c, and what it leaves over shows whether the trainer scored these log-probs at all.

Shapes: N completions, T tokens in the longest, n tokens in all, V vocabulary, C hidden size.
"""

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from plaingrpo.audit.card.scenarios import EOS, EOS_ID, TOKENIZER, Scenario
from plaingrpo.audit.card.watching import Sample
from plaingrpo.audit.trace import Trace
from plaingrpo.model import Transformer

_ROUNDING = 1e-4  # the share of a gradient that float32 may get wrong, with room to spare
_RIDGE = 1e-11  # shared tokens make the equations singular, and this picks their smallest solution


class Reader:
    """One batch as tokens, which any of the run's models can read."""

    def __init__(self, samples: list[Sample], scenario: Scenario, overhang: int = 0) -> None:
        self._samples = samples
        self._scenario = scenario
        limit = scenario.options["max_completion_length"] + overhang
        prompts = _padded([s.prompt[:1] + scenario.in_prompt + s.prompt[1:] for s in samples], "left")
        completions = _padded([s.completion + EOS for s in samples], "right")[:, :limit]
        self._ids = torch.cat([prompts, completions], 1)
        self._mask = completions >= 0  # [N, T]
        self.drawn = completions[self._mask][:, None]  # [n, 1]
        self.has_stopped = (completions == EOS_ID).any(1)  # [N]
        _, self._group = prompts.unique(dim=0, return_inverse=True)
        self._rewards = torch.tensor([s.reward for s in samples], dtype=torch.float64)

    def read(self, model: Transformer, heat: int = 1, shift: int = 1, **inputs: Any) -> tuple[Tensor, Tensor]:
        """log π [n, V] at each completion token, and what the output layer got there, [n, C].

        The other arguments make mistakes: see `misreading`.
        """
        ids = self._ids.where(self._ids >= 0, self._scenario.pad_id)
        hidden = model(ids, **{"attention_mask": self._ids >= 0} | inputs).roll(shift, 1)
        hidden = hidden[:, -self._mask.shape[1] :][self._mask] / self._scenario.options["temperature"] ** heat
        return model.lm_head(hidden).log_softmax(1), hidden

    def misreading(self, model: Transformer) -> str:
        """The id of the wrong way to read the batch that gives the trainer's gradient."""
        everything = torch.ones_like(self._ids)
        by_value = self._ids > EOS_ID
        ways: list[tuple[str, dict[str, Any]]] = [
            ("logps=no_temperature", {"heat": 0}),
            ("logps=temperature_twice", {"heat": 2}),
            ("logps=unshifted", {"shift": 0}),
            ("logps=padding", {"attention_mask": everything}),
            ("logps=masked_by_value", {"attention_mask": by_value}),
            ("logps=masked_by_value", {"attention_mask": by_value, "position_ids": everything.cumsum(1)}),
        ]
        for name, way in ways:
            if any(self.traces(model, *self.read(model, **way))):
                return name
        longer = Reader(self._samples, self._scenario, overhang=1)
        return "logps=invented_eos" if any(longer.traces(model, *longer.read(model))) else "logps=unnamed"

    def traces(self, model: Transformer, logps: Tensor, hidden: Tensor) -> Iterator[Trace]:
        """Each trace that gives the output layer's gradient. They differ in what that cannot show.

        Completions that begin alike share a token, and only the sum of their c shows. We split it as a mean
        over tokens would, or as one over sequences. Cut-off completions may be masked out, or not.
        """
        gradient = gradient_of(model.lm_head.weight)  # [V, C]
        errors = self._errors(logps)
        products = (errors @ errors.T) * (hidden @ hidden.T)  # [n, n], of each two tokens' gradients
        overlaps = ((errors @ gradient) * hidden).sum(1)
        ridge = _RIDGE * products.diag().diag()
        lengths = self._mask.sum(1)
        for is_kept in torch.stack([self.has_stopped, lengths > 0]).unique(dim=0):
            for shares in (is_kept.double(), is_kept.double() / lengths):
                root = shares.repeat_interleave(lengths).sqrt()
                c = root * torch.linalg.solve(root[:, None] * products * root + ridge, root * overlaps)
                if (errors.T * c @ hidden - gradient).norm() <= _ROUNDING * gradient.norm():
                    yield {
                        "rewards": self._rewards,
                        "group": self._group,
                        "completion_mask": self._mask & is_kept[:, None],
                        "logps_grad": self._by_completion(c * (c.abs() > _ROUNDING * c.abs().max())),
                    }

    def fits(self, model: Transformer, logps: Tensor, hidden: Tensor, is_clipped: bool, c: Tensor) -> bool:
        """Whether this c [N, T] gives the output layer's gradient."""
        ours = self._errors(logps).T * c[self._mask] @ hidden
        theirs = gradient_of(model.lm_head.weight)
        if is_clipped:
            ours = ours * min(1, float(theirs.norm() / ours.norm()))
        return bool((ours - theirs).norm() <= 10 * _ROUNDING * theirs.norm())

    def _errors(self, logps: Tensor) -> Tensor:
        """[n, V]. In the output layer, the gradient of a token's log π is its error ⊗ its hidden state."""
        return torch.zeros_like(logps).scatter(1, self.drawn, 1) - logps.exp()

    @torch.enable_grad()
    def gives_all(self, model: Transformer, c: Tensor) -> bool:
        """Whether a c [N, T] that fits the output layer gives every other weight's gradient too."""
        logps, _ = self.read(model)
        weights = list(model.parameters())  # the output layer comes last
        ours = torch.autograd.grad((self.of_the_drawn(logps) * c).sum(), weights)
        theirs = list(map(gradient_of, weights))
        clip = theirs[-1].norm() / ours[-1].norm()
        pairs = zip(ours, theirs, strict=True)
        return all((clip * x - y).norm() <= 100 * _ROUNDING * y.norm() for x, y in pairs)

    def of_the_drawn(self, logps: Tensor) -> Tensor:
        """[N, T] from [n, V]."""
        return self._by_completion(logps.gather(1, self.drawn))

    def _by_completion(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._mask.shape).masked_scatter(self._mask, values)


def gradient_of(p: Tensor) -> Tensor:
    return torch.zeros_like(p) if p.grad is None else p.grad


def _padded(texts: list[str], side: Literal["left", "right"]) -> Tensor:
    """Token ids, with -1 for padding."""
    ids = [torch.tensor(TOKENIZER.encode(text).ids) for text in texts]
    return pad_sequence(ids, batch_first=True, padding_value=-1, padding_side=side)
