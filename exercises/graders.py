"""A grader for each part of the assignment. It returns if the part is right, and else raises a Mistake.

What is right comes from grpo.py, and never from the solution, which a teacher may have taken away.
"""

import copy
import io
import math
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import partial
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parameters_to_vector
from torch.nn.utils.rnn import pad_sequence

from plaingrpo import audit, grpo
from plaingrpo.config import Config
from plaingrpo.model import Transformer
from plaingrpo.models import Loaded, open_model, save

# Their lengths differ, and one completion was cut off. The stop token is 0, which people also pad with.
STOP = 0
PROMPTS = [[3, 4, 2], [3, 4, 2], [5, 2], [6, 7, 8, 9, 2], [4, 2], [9, 3, 2]]
COMPLETIONS = [[5, 6, STOP], [STOP], [7, 3, 3, 8], [4, STOP], [9, 5, STOP], [6, STOP]]
ADVANTAGES = torch.tensor([1.0, -1.0, 0.5, -0.5, 1.5, -0.7], dtype=torch.float64)

ROUNDING = 1e-3  # as a share of the result: far above float32's, and far below any mistake's effect

# The audit kit speaks to authors of trainers. These put its findings into a student's words, by their ids and
# then word by word. A finding that is still about something else is left out, and a small case stands for it.
OUR_TEXTS = {
    "grouping=tiled": "each column is taken for a group, but a group is a row. Take mean and std over dim 1.",
    "grouping=batch": "the mean is that of all rewards, and not of each group. Take it over dim 1.",
}
OUR_WORDS = {
    "the normaliser": "the mean over tokens",
    "KL estimator": "KL term",
    "the reference, a constant": "what they should be, a constant",
    "of its micro-batch of": "of the batch of",
}
NOT_IN_THE_ASSIGNMENT = re.compile(r"\b(ids?|tiled|trace|micro-batch|sampler|unscored|normaliser|logged)\b")


class Mistake(Exception):
    """What is wrong, in words for the student."""


class Student(dict[str, Any]):
    """The names that the student's file defines."""

    def __missing__(self, name: str) -> None:
        raise Mistake(f"the file has no `{name}`. Start from exercises/assignment.py, and keep its names.")


Grader = Callable[[Student], None]


def expect_tensor(value: Any, what: str, shape: tuple[int, ...], meaning: str) -> None:
    if not isinstance(value, Tensor):
        found = "None: is a `return` missing?" if value is None else f"of type {type(value).__name__}."
        raise Mistake(f"{what} must be a tensor, but is {found}")
    if value.shape != shape:
        raise Mistake(f"{what} must be {meaning}. Its shape is {list(value.shape)}, not {list(shape)}.")


def distance(theirs: Tensor, ours: Tensor) -> float:
    """As a share of our result. NaN is infinitely far."""
    share = (theirs - ours).norm() / ours.norm()
    return float(share.detach().nan_to_num(math.inf))


def named(verdict: audit.Verdict) -> list[str]:
    """The audit kit's findings, in the assignment's words."""
    lines = []
    for finding in verdict.findings:
        text = finding.text.partition(": it matches with")[0]  # the flags that make grpo.py do the same
        text = OUR_TEXTS.get(finding.id, text)
        for theirs, ours in OUR_WORDS.items():
            text = text.replace(theirs, ours)
        if NOT_IN_THE_ASSIGNMENT.search(text):
            continue
        if finding.kind == "bug":
            lines.append(f"bug: {text}")
        elif verdict.explained:  # a convention that fits only in part would mislead
            lines.append(f"not what the docstring asks: {text}")
    return lines


def random_model(seed: int) -> Loaded:
    """Its weights are large, so that each prediction depends much on all tokens before it."""
    model, chat = open_model(Config(task="sort", seed=seed))
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.detach().mul_(3)
    return Loaded(model, chat)


# ---------------------------------------------------------------------------- advantages


def advantages(student: Student) -> None:
    # The audit kit's rewards are square, which would hide a mix-up of P and G. So these come first.
    rewards = torch.tensor([[1, 0, 0], [0.5, -2, 3]], dtype=torch.float64)
    given = rewards.clone()
    theirs = student["advantages"](given)
    expect_tensor(theirs, "the result", (2, 3), "[P, G], like the rewards")
    if not torch.equal(given, rewards):
        raise Mistake("it changes the caller's rewards in place. Write R = R - x, not R -= x.")

    def step(t: dict[str, Tensor]) -> dict[str, Tensor]:
        groups = len(t["group"].unique())
        return {"advantages": student["advantages"](t["rewards"].view(groups, -1)).flatten()}

    verdict = audit.probe(step, precision="float32")
    lines = named(verdict)
    other_second_group = rewards * torch.tensor([[1], [5]])
    if not lines and distance(student["advantages"](other_second_group)[0], theirs[0]) > ROUNDING:
        lines.append("bug: one group's rewards change another's advantages. Take mean and std over dim 1.")
    ours = grpo.advantages(rewards.flatten(), torch.tensor([0, 0, 0, 1, 1, 1])).view(2, 3)
    if distance(theirs, ours) > ROUNDING:
        lines.append(f"Rewards {brief(rewards)} should give {brief(ours)}, not {brief(theirs)}.")
    elif not verdict.ok and not lines:
        lines.append("It differs only where a group's rewards are close or equal. Look at the 1e-4.")
    if lines:
        raise Mistake("\n".join(lines))


def brief(values: Tensor) -> str:
    return str(values.double().round(decimals=3).tolist())


# ---------------------------------------------------------------------------- log_probs


def log_probs(student: Student) -> None:
    model, chat = random_model(0)
    ours, _, our_mask = grpo.log_probs(model, PROMPTS, COMPLETIONS)
    logps, mask = their_log_probs(student, model)
    expect_tensor(logps, "logps", ours.shape, "[N, T], with the completions' tokens and not the prompts'")
    expect_tensor(mask, "the mask", ours.shape, "[N, T], like logps")
    if mask.requires_grad or logps.dtype == torch.bool:
        raise Mistake("the log-probs must come first, and the mask second.")

    prompts = [torch.tensor(ids) for ids in PROMPTS]
    prompt_ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    trace = {
        "prompt_ids": prompt_ids,
        "prompt_mask": prompt_ids != STOP,
        "completion_ids": pad_sequence([torch.tensor(ids) for ids in COMPLETIONS], batch_first=True),
        "completion_mask": our_mask,
        "logps": ours.detach(),
        "advantages": ADVANTAGES,
    }
    if not torch.equal(mask.double(), our_mask.double()):
        lines = named(audit.check(trace | {"completion_mask": mask.bool()}, stop_id=STOP))
        n = int((mask != our_mask).any(1).nonzero()[0])
        lines.append(
            f"The completion {COMPLETIONS[n]}, where {STOP} is the stop token, should get the mask "
            f"{our_mask[n].tolist()}, not {mask[n].tolist()}."
        )
        raise Mistake("\n".join(lines))

    if not logps.isfinite().all():
        raise Mistake("logps holds NaN or inf. Even in the padding that spoils the gradient: pad with 0.")
    if distance(logps[our_mask], ours[our_mask]) > ROUNDING:
        with TemporaryDirectory() as folder:
            save(model, chat, folder)
            lines = named(audit.check(trace | {"logps": logps.detach().float()}, model=folder))
        if not lines:
            lines.append(why_other_log_probs(student, model, logps.where(our_mask, 0), ours, our_mask))
        raise Mistake("\n".join(lines))

    if not logps.requires_grad:
        raise Mistake("logps has no gradient. Look for no_grad, detach, item, or torch.tensor of tensors.")
    if distance(gradient(logps[our_mask].sum(), model), gradient(ours.sum(), model)) > ROUNDING:
        raise Mistake("the values are right, but a part of the gradient is missing: is something detached?")


def their_log_probs(student: Student, model: Transformer) -> tuple[Tensor, Tensor]:
    prompts = copy.deepcopy(PROMPTS)
    completions = copy.deepcopy(COMPLETIONS)
    result = student["log_probs"](model, prompts, completions)
    if (prompts, completions) != (PROMPTS, COMPLETIONS):
        raise Mistake("it changes the caller's lists in place. Write a + b, not a += b.")
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise Mistake("it must return two tensors: logps, mask.")
    return result[0], result[1]


def why_other_log_probs(
    student: Student, model: Transformer, theirs: Tensor, ours: Tensor, mask: Tensor
) -> str:
    """The mistakes that the audit kit has no name for. The log-probs are [N, T], and 0 outside the mask."""
    if distance(theirs[mask], ours[mask].exp()) < ROUNDING:
        return "these are the probabilities, and not their logarithms."
    if distance(theirs, -ours) < ROUNDING:
        return "the sign is wrong: a cross-entropy is minus the log-prob."
    tokens = [[token] for token in range(model.config.vocab_size)]
    logps, _ = student["log_probs"](model, [PROMPTS[0]] * len(tokens), tokens)
    total = logps.exp().sum().item()
    if abs(total - 1) > ROUNDING:
        return (
            f"the probabilities of all possible next tokens add up to {total:.3g}, not 1. Take log_softmax "
            "over the vocabulary, and pick each token from the prediction that was made just before it."
        )
    n = int((theirs - ours).norm(dim=1).argmax())  # the completion that is furthest off
    return (
        f"After the prompt {PROMPTS[n]}, the completion {COMPLETIONS[n]} should get the log-probs "
        f"{brief(ours[n, mask[n]])}, not {brief(theirs[n, mask[n]])}.\nDoes each token see just its prompt "
        "and the tokens before it, and do the logits go through exactly one softmax?"
    )


def gradient(value: Tensor, model: Transformer) -> Tensor:
    return parameters_to_vector(torch.autograd.grad(value, list(model.parameters()), materialize_grads=True))


# ---------------------------------------------------------------------------- grpo_loss

# (ρ, A, u): the policy term alone, the KL term alone, and then each side of the clip for each sign of A.
SINGLE_TOKENS = [(1, 1, 0), (1, 0, 1), (2, 1, 0), (2, -1, 0), (0.5, 1, 0), (0.5, -1, 1)]


def grpo_loss(student: Student) -> None:
    # The policy term comes first, alone. Neither epsilon is the usual 0.2, which may have been typed in.
    for cfg in (Config(epsilon=0.3, beta=0), Config(epsilon=0.1, beta=0.5)):
        on_their_masks(partial(grade_loss_under, cfg, student["grpo_loss"]), student)


def on_their_masks(grade: Callable[[torch.dtype], None], student: Student) -> None:
    """A loss may rely on the kind of mask that its author's log_probs makes. So it must work with that."""
    mask_type = torch.bool
    with suppress(Exception):
        mask_type = their_log_probs(student, random_model(0).model)[1].dtype
    try:
        grade(mask_type)
    except (Mistake, IndexError, RuntimeError) as error:
        if mask_type == torch.bool:
            raise
        try:
            grade(torch.bool)
        except (Mistake, IndexError, RuntimeError):
            raise error from None
        raise Mistake(
            f"it is right for a mask of booleans, but your log_probs makes one of {mask_type}. As an index, "
            "a mask of integers picks rows 0 and 1, and not the tokens. Write x[mask.bool()]."
        ) from None


def grade_loss_under(cfg: Config, their_function: Callable[..., Tensor], mask_type: torch.dtype) -> None:
    def their_loss(logps: Tensor, old: Tensor, ref: Tensor, A: Tensor, mask: Tensor) -> Tensor:
        inputs = [logps, old, ref, A.double(), mask.to(mask_type)]  # in the types that the loop has
        given = [x.clone() for x in inputs]
        loss: Tensor = their_function(*given, cfg)
        if isinstance(loss, Tensor):
            loss = loss.squeeze()
        expect_tensor(loss, "the loss", (), "one number")
        if not all(map(torch.equal, given[1:], inputs[1:])):
            raise Mistake("it changes an argument in place, which the next step needs. Write x = x - y.")
        return loss

    def step(t: dict[str, Tensor]) -> dict[str, Tensor]:
        loss = their_loss(t["logps"], t["old_logps"], t["ref_logps"], t["advantages"], t["completion_mask"])
        return {"loss": loss}

    if shares_a_ratio(their_loss):
        raise Mistake(
            "there is one ratio for the whole completion, but each token must have its own. "
            "Do not add up, or average, the log-probs before the exp."
        )
    verdict = audit.probe(step, precision="float32", epsilon=cfg.epsilon, beta=cfg.beta)
    if verdict.ok:
        return
    lines = named(verdict)
    if not verdict.explained or not lines:
        lines.append(one_wrong_token(their_loss, cfg))
    raise Mistake("\n".join([f"With epsilon {cfg.epsilon:g} and beta {cfg.beta:g}:", *lines]))


def shares_a_ratio(their_loss: Callable[..., Tensor]) -> bool:
    """Whether one token's gradient changes with the old log-prob of the token after it."""
    gradients = []
    for change in (0.0, 0.05):  # too little for the clip to act
        logps = torch.full((2, 2), -2.0, requires_grad=True)
        old = logps.detach() + torch.tensor([0, change])
        loss = their_loss(logps, old, logps.detach(), torch.ones(2), torch.ones(2, 2))
        if not loss.requires_grad:
            return False
        gradients.append(torch.autograd.grad(loss, logps, materialize_grads=True)[0][0, 0].item())
    return abs(gradients[0] - gradients[1]) > ROUNDING * abs(gradients[0])


def one_wrong_token(their_loss: Callable[..., Tensor], cfg: Config) -> str:
    """Where the audit kit cannot name the mistake: a case that is small enough to work out by hand."""
    mask = torch.ones(1, 1, dtype=torch.bool)
    for ratio, advantage, u in SINGLE_TOKENS:
        logps = torch.tensor([[-2.0]])
        inputs = (logps, logps - math.log(ratio), logps + u, torch.tensor([float(advantage)]), mask)
        ours = our_loss(*inputs, cfg).item()
        theirs = their_loss(*inputs).item()
        if not math.isclose(theirs, ours, abs_tol=ROUNDING):
            case = f"ρ = {ratio}, A = {advantage} and u = {u}"
            return f"One token with {case} should have the loss {ours:.3f}, not {theirs:.3f}."
    return "Single tokens get the right value. Look at the mask, the mean, and anything that is detached."


def our_loss(logps: Tensor, old: Tensor, ref: Tensor, A: Tensor, mask: Tensor, cfg: Config) -> Tensor:
    return grpo.grpo_loss(logps, old, ref, A, mask, grpo.token_weights(mask, cfg), cfg).total


# ---------------------------------------------------------------------------- update

UPDATE = Config(num_iterations=3, beta=0.5, max_grad_norm=0.7)
RATE = 0.05  # of plain SGD, which shows the size of a gradient. Adam would hide it.

# Ways to get it wrong. `our_update` can make each, and the student's weights tell which one they made.
SLIPS = {
    "one step": "the weights move by one step, not by cfg.num_iterations. Is optimizer.step() in the loop?",
    "two steps": "it takes two steps, whatever cfg.num_iterations is.",
    "old moves": "π_old is computed again at each step, so the ratio is always 1. Compute it once, before.",
    "old is live": "π_old has a gradient, which cancels that of π in the ratio. Compute it once, with none.",
    "old is ref": "π_old is the reference. It must be the model as it comes in, which sampled.",
    "ref is old": "π_ref is the model as it comes in. It must be the reference.",
    "swapped": "the old log-probs and the reference's are swapped.",
    "no zero": "each step's gradient is added to the last one's. Call optimizer.zero_grad() in the loop.",
    "no clip": "the gradient is not clipped. Clip it after backward(), and before optimizer.step().",
    "clip to 1": "the gradient is clipped to norm 1, not to cfg.max_grad_norm.",
    "clip values": "each element of the gradient is clipped, and not its norm.",
}
SLIPPED_STEPS = {"one step": 1, "two steps": 2}
SLIPPED_NORMS = {"no clip": math.inf, "clip to 1": 1.0}


def update(student: Student) -> None:
    def their_update(model: Transformer, reference: Transformer, optimizer: torch.optim.Optimizer) -> None:
        optimizer.register_step_post_hook(lambda *_: steps.append(True))
        student["update"](model, reference, optimizer, PROMPTS, COMPLETIONS, ADVANTAGES.clone(), UPDATE)

    steps: list[bool] = []  # of the optimizer that is given
    theirs = movement(their_update)
    if not theirs.any():
        raise Mistake("the weights do not move. The order is zero_grad(), backward(), clip, step().")
    if not steps:
        raise Mistake(
            "the weights move, but not by the optimizer that is given. A new optimizer in each update "
            "forgets Adam's running averages: call step() on the argument."
        )
    off = distance(theirs, movement(our_update))
    if off < ROUNDING:
        return
    for slip, text in SLIPS.items():
        if distance(theirs, movement(our_update, slip)) < ROUNDING:
            raise Mistake(text)
    raise Mistake(
        f"the weights' change is {off:.0%} off. Compute the old and the reference's log-probs once, with no "
        "gradient. Then at each step: new log-probs, the loss, zero_grad(), backward(), clip, step()."
    )


def movement(an_update: Callable[..., None], *more: str) -> Tensor:
    """How far an update moves each weight of one fixed model."""
    model = random_model(0).model
    start = weights(model)
    an_update(model, random_model(1).model, torch.optim.SGD(model.parameters(), RATE), *more)
    return weights(model) - start


def weights(model: Transformer) -> Tensor:
    return parameters_to_vector(model.parameters()).detach()


def our_update(
    model: Transformer, reference: Transformer, optimizer: torch.optim.Optimizer, slip: str = ""
) -> None:
    old = grpo.log_probs(model, PROMPTS, COMPLETIONS)[0].detach()
    ref = grpo.log_probs(reference, PROMPTS, COMPLETIONS)[0].detach()
    if slip == "old is ref":
        old = ref
    if slip == "ref is old":
        ref = old
    if slip == "swapped":
        old, ref = ref, old
    steps = SLIPPED_STEPS.get(slip, UPDATE.num_iterations)
    norm = SLIPPED_NORMS.get(slip, UPDATE.max_grad_norm)
    clip = clip_grad_value_ if slip == "clip values" else clip_grad_norm_
    for _ in range(steps):
        logps, _, mask = grpo.log_probs(model, PROMPTS, COMPLETIONS)
        if slip == "old moves":
            old = logps.detach()
        if slip == "old is live":
            old = logps
        if slip != "no zero":
            optimizer.zero_grad()
        our_loss(logps, old, ref, ADVANTAGES, mask, UPDATE).backward()
        clip(model.parameters(), norm)
        optimizer.step()


# ---------------------------------------------------------------------------- the notebook's first rungs


def reinforce_loss(student: Student) -> None:
    logps = torch.tensor([[-1.0, -2, -3], [-0.5, -4, -6]])
    mask = torch.tensor([[True, True, True], [True, False, False]])
    A = torch.tensor([2.0, -1], dtype=torch.float64)
    terms = -A[:, None] * logps
    slips = {
        "the sign is wrong. A loss is made small, so it needs a minus.": -terms[mask].mean(),
        "it is the sum over tokens, and not their mean.": terms[mask].sum(),
        "the padding is in the mean. Use the mask.": terms.mean(),
        "the padding counts in the number of tokens.": (terms * mask).mean(),
        "it is a mean over completions, and not over tokens.": terms[mask].sum() / 2,
    }

    def grade(mask_type: torch.dtype) -> None:
        theirs = student["reinforce_loss"](logps.clone().requires_grad_(), A.clone(), mask.to(mask_type))
        expect_tensor(theirs, "the loss", (), "one number")
        case = f"logps {brief(logps)}, A {brief(A)} and the mask {mask.tolist()}"
        expect_value(theirs, terms[mask].mean(), slips, case)
        if not theirs.requires_grad:
            raise Mistake("the loss has no gradient. Look for detach, item, or torch.tensor of tensors.")

    on_their_masks(grade, student)


def centred(student: Student) -> None:
    rewards = torch.tensor([[1, 0, 0], [5, 2, 4]], dtype=torch.float64)
    theirs = student["centred"](rewards.clone())
    expect_tensor(theirs, "the result", (2, 3), "[P, G], like the rewards")
    slips = {
        "the sign is wrong. A better completion must get more.": rewards.mean() - rewards,
        "each group has its own mean. That is the next rung!": rewards - rewards.mean(1, keepdim=True),
    }
    expect_value(theirs, rewards - rewards.mean(), slips, f"Rewards {brief(rewards)}")


def expect_value(theirs: Tensor, ours: Tensor, slips: dict[str, Tensor], case: str) -> None:
    """`slips` has the results of known mistakes, each under its description."""
    if distance(theirs, ours) < ROUNDING:
        return
    known = [text for text, result in slips.items() if distance(theirs, result) < ROUNDING]
    raise Mistake("\n".join([*known, f"{case} should give {brief(ours)}, not {brief(theirs)}."]))


def clipped_loss(student: Student) -> None:
    def as_grpo_loss(logps: Tensor, old: Tensor, _: Tensor, A: Tensor, mask: Tensor, cfg: Config) -> Any:
        return student["clipped_loss"](logps, old, A, mask, cfg.epsilon)

    grade_loss_under(Config(epsilon=0.3, beta=0), as_grpo_loss, torch.bool)  # the notebook gives it our mask


# ---------------------------------------------------------------------------- training

ADAM_ROUNDING = 0.02  # Adam scales a tiny gradient up, and its rounding with it
LEAST_GAIN = 0.3  # in reward. The solution gains about 0.6.


def training(student: Student) -> None:
    model, chat = student["tiny_model"]()
    compare_with_train(student, Loaded(model, chat))

    print("Training with your code:", flush=True)
    curve = student["learn"](model, chat, student["TINY_ROWS"], student["tiny_cfg"])
    end = mean(curve[-5:])
    if not end >= curve[0] + LEAST_GAIN:
        raise Mistake(
            f"the reward went from {curve[0]:.2f} to {end:.2f}. It should gain {LEAST_GAIN} or more."
        )


def compare_with_train(student: Student, start: Loaded) -> None:
    """Two batches of the student's loop must move the weights as `train` in grpo.py does."""
    rows = student["TINY_ROWS"]
    cfg = student["tiny_cfg"]
    cfg = replace(cfg, max_steps=2 * cfg.num_iterations, shuffle_dataset=False, lr_scheduler_type="constant")

    def reward(completions: list[str], answer: list[str]) -> list[float]:
        return list(map(student["reward"], completions, answer))

    theirs = copy.deepcopy(start.model)
    ours = copy.deepcopy(start.model)
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        student["learn"](theirs, start.chat, rows, cfg)
        cfg = replace(cfg, output_dir=folder, disable_tqdm=True)
        list(grpo.train(cfg, model=Loaded(ours, start.chat), train_dataset=rows, reward=reward))

    before = weights(start.model)
    off = distance(weights(theirs) - before, weights(ours) - before)
    if off > ADAM_ROUNDING:
        raise Mistake(
            f"after two batches, the weights' change is {off:.0%} off that of `train` in grpo.py. Is `learn` "
            "as it was given, and does no gradient carry over from one call of `update` to the next?"
        )
