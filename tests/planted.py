"""Somebody else's trainer, with switches for faults. It shares no code with the audit kit.

`make bench-audit` runs this file, and prints the kit's false alarms and its diagnosis rate.
"""

import random
import time
from collections import Counter
from itertools import product

import torch

from plaingrpo import UserError
from plaingrpo.audit import check

# Each fault, and words that a right diagnosis holds.
FAULTS = {
    "population std": "population standard deviation",
    "variance": "divided by the variance",
    "batch std": "--scale_rewards batch",
    "no std": " none",
    "small epsilon": "epsilon that is added",
    "large epsilon": "epsilon that is added",
    "epsilon under the root": "under the square root",
    "grouped by position": "grouped by position",
    "batch baseline": "mean of the whole batch",
    "leave one out": "leave-one-out",
    "None as 0": "counts as 0",
    "None as 1": "counts as 1",
    "sequence mean": "--loss_type grpo",
    "constant divisor": "--loss_type dr_grpo",
    "padded divisor": "counts padding",
    "width alone": "padded width alone",
    "token sum": "number of completions",
    "mean of micro-batch means": "mean of micro-batch means",
    "accumulation undivided": "4 times the reference",
    "accumulation divided twice": "0.25 times the reference",
    "stop token dropped": "stop token",
    "mask shifted": "shifted to the right",
    "padding trained": "padding is not masked",
    "no minimum": "without the minimum",
    "no clipping": "never clipped",
    "clip higher": "--epsilon_high 0.28",
    "product ratio": "product of its token ratios",
    "GSPO": "--importance_sampling_level sequence",
    "old ignored": "old_logps are ignored",
    "k1": "estimator is k1",
    "k2": "estimator is k2",
    "k3 swapped": "swapped",
    "plain k3": "--use_bias_correction_kl false",
    "KL detached": "KL term is detached",
    "KL missing": "KL term is missing",
    "std of the others": "--std_type leave_one_out",
    "whitened": "--whiten_advantages",
    "parentheses": "only the mean is divided",
    "KL to go": "--beta 0.1 --kl_in advantages",
    "dual clip": "--delta 1.5",
    "cispo": "--cispo_floor 0.8",
    "capped ratio": "capped whatever",
    "sapo": "--loss_type sapo",
    "dppo": "--loss_type dppo",
    "truncated weights": "clip_max 2",
    "masked weights": "mode sequence_mask",
    "broadcast": "all advantages of its micro-batch of 4",
    "capped KL": "--kl_cap 10",
    "k3+": "--kl_estimator k3+",
    "KL by sequence": "--kl_normalizer sequence",
    "KL subtracted": "KL term has the wrong sign",
    "KL ratio detached": "ratio is detached",
    "entropy bonus": "--entropy_coef 0.01",
    "uneven micro-batches": "weighed by their numbers of completions",
}
BUGS = {  # the other faults are conventions
    "variance",
    "grouped by position",
    "batch baseline",
    "None as 0",
    "None as 1",
    "width alone",
    "parentheses",
    "accumulation undivided",
    "accumulation divided twice",
    "stop token dropped",
    "mask shifted",
    "broadcast",
    "padding trained",
    "no minimum",
    "old ignored",
    "capped ratio",
    "k3 swapped",
    "KL detached",
    "KL subtracted",
    "KL ratio detached",
}
# Each trainer's default objective: its beta, and its switches.
TRAINERS = {
    "verl": (0.001, ["epsilon 1e-6", "dual clip 3", "mean of micro-batch means", "capped KL"]),
    "verl_0_9": (0.001, ["epsilon 1e-6", "dual clip 3", "capped KL"]),
    "skyrl": (0.001, ["epsilon 1e-6", "capped KL", "KL by sequence"]),
    "slime": (0, ["epsilon 1e-6", "sequence mean"]),
    "open_instruct": (0.05, ["no std", "clip 1.272", "truncated weights", "plain k3"]),
    "nemo_rl": (0.01, ["leave one out", "std of the others", "epsilon 1e-6", "k3+"]),
    "prime_rl": (0, ["no std", "dppo", "sampler as old"]),
    "openrlhf": (0.01, ["epsilon 1e-9", "KL to go"]),
    "paper": (0.04, ["sequence mean", "plain k3"]),
    "dapo": (0, ["clip higher"]),
    "dr_grpo": (0, ["no std", "constant divisor"]),
}
PAIRS = [
    ("population std", "sequence mean"),
    ("None as 0", "grouped by position"),
    ("no minimum", "token sum"),
    ("stop token dropped", "k2"),
    ("accumulation undivided", "no clipping"),
]
FLAGS = {"beta": 0.1, "max_completion_length": 16}
GROUP_SIZE = 4
MICRO_BATCHES = 4


def _pick(faults, table, default):
    """The table's entry for the first fault that it has."""
    for fault in faults:
        if fault in table:
            return table[fault]
    return default


# ---------------------------------------------------------------------------- the trainer


def _advantages(rewards, group, mask, faults):
    if "None as 0" in faults:
        rewards = rewards.nan_to_num(0)
    if "None as 1" in faults:
        rewards = rewards.nan_to_num(1)
    if "grouped by position" in faults:
        group = torch.arange(len(group)) // (len(group) // len(group.unique()))
    if "batch baseline" in faults:
        group = torch.zeros_like(group)

    scored = ~rewards.isnan()
    A = torch.zeros_like(rewards)
    for g in group.unique():
        members = (group == g) & scored
        r = rewards[members]
        if len(r) < 2:
            continue
        baseline = (r.sum() - r) / (len(r) - 1) if "leave one out" in faults else r.mean()
        divisor = _divisor(_std(r, rewards[scored], faults), faults)
        A[members] = r - baseline / divisor if "parentheses" in faults else (r - baseline) / divisor
    if "whitened" in faults:
        of_tokens = A[:, None].expand_as(mask)[mask.bool() & scored[:, None]]
        A = (A - of_tokens.mean()) / (of_tokens.var() + 1e-8).sqrt() * scored
    return A


def _std(r, all_rewards, faults):
    if "std of the others" in faults and len(r) == 2:
        return torch.zeros_like(r)
    if "std of the others" in faults:
        others = [torch.cat([r[:n], r[n + 1 :]]) for n in range(len(r))]
        return torch.stack([x.std() for x in others])
    if "batch std" in faults:
        return all_rewards.std()
    return r.std(correction=0 if "population std" in faults else 1)


def _divisor(std, faults):
    usual = std + _pick(faults, {"epsilon 1e-6": 1e-6, "epsilon 1e-9": 1e-9}, 1e-4)
    if "std of the others" in faults:
        usual = usual.where(std > 0, 1)
    divisors = {
        "whitened": 1,
        "no std": 1,
        "variance": std**2 + 1e-4,
        "small epsilon": std + 1e-8,
        "large epsilon": std + 1e-2,
        "epsilon under the root": (std**2 + 1e-4).sqrt(),
    }
    return _pick(faults, divisors, usual)


def _mask(t, faults):
    mask = t["completion_mask"].to(t["logps"].dtype)
    zeros = torch.zeros_like(mask[:, :1])
    masks = {
        "stop token dropped": torch.cat([mask[:, 1:], zeros], 1),
        "mask shifted": torch.cat([zeros, mask[:, :-1]], 1),
        "padding trained": torch.ones_like(mask),
    }
    return _pick(faults, masks, mask)


def _policy(logps, old, log_ratio, A, mask, faults):
    summed = (log_ratio * mask).sum(1, keepdim=True)
    log_ratios = {
        "product ratio": summed,
        "GSPO": summed / mask.sum(1, keepdim=True).clamp(min=1),
        "old ignored": logps - logps.detach(),
    }
    ratio = _pick(faults, log_ratios, log_ratio).exp()
    clipped = ratio.clamp(0.8, _pick(faults, {"clip higher": 1.28, "clip 1.272": 1.272}, 1.2))
    if "broadcast" in faults:
        mates = A.view(-1, 1, 4).expand(-1, 4, -1).reshape(len(A), 1, 4)  # its micro-batch's advantages
        return torch.max(-ratio[..., None] * mates, -clipped[..., None] * mates).sum(2)

    ppo = torch.max(-ratio * A, -clipped * A)
    moved = logps.exp() - old.exp()
    is_trusted = torch.where(A > 0, moved <= 0.2, moved >= -0.2)
    tau = 1 + 0.05 * (A <= 0).to(A.dtype)
    policies = {
        "no minimum": -clipped * A,
        "no clipping": -ratio * A,
        "capped ratio": -ratio.clamp(max=1.2) * A,
        "dual clip": torch.where(A < 0, torch.min(ppo, -1.5 * A), ppo),
        "dual clip 3": torch.where(A < 0, torch.min(ppo, -3 * A), ppo),
        "cispo": -clipped.detach() * A * logps,
        "sapo": -A * 4 / tau / (1 + (tau * (1 - ratio)).exp()),
        "dppo": -A * ratio * is_trusted + 0.001 * log_ratio**2,
        "REINFORCE": -A * logps,
    }
    return _pick(faults, policies, ppo)


def _sampler_correction(old, sampler, mask, faults):
    gap = (old - sampler) * mask
    of_completion = gap.sum(1, keepdim=True).exp()
    corrections = {
        "truncated weights": gap.exp().clamp(max=2),
        "masked weights": of_completion * (of_completion <= 3),
    }
    return _pick(faults, corrections, 1)


def _kl(logps, ref, log_ratio, faults):
    u = ref - logps
    k3 = u.exp() - u - 1
    ratio = log_ratio.exp()
    terms = {
        "k1": -u,
        "k2": u * u / 2,
        "k3 swapped": (-u).exp() + u - 1,
        "plain k3": k3,
        "capped KL": k3.clamp(max=10),
        "k3+": k3.clamp(max=10) * (logps - logps.detach()).exp(),
        "KL subtracted": -k3 * ratio,
        "KL detached": (k3 * ratio).detach(),
        "KL ratio detached": k3 * ratio.detach(),
        "KL missing": 0,
        "KL to go": 0,
    }
    return _pick(faults, terms, k3 * ratio)


def _total(x, mask, micro_batch, faults):
    """The loss, from terms `x` that are masked already."""
    N, T = mask.shape
    if "uneven micro-batches" in faults:
        parts = [micro_batch == n for n in micro_batch.unique()]
        return sum(x[part].sum() / mask[part].sum() * part.sum() / N for part in parts)
    means = []
    for part, part_mask in zip(x.chunk(MICRO_BATCHES), mask.chunk(MICRO_BATCHES), strict=True):
        means.append(part.sum() / part_mask.sum().clamp(min=1))
    totals = {
        "sequence mean": (x.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)).mean(),
        "constant divisor": x.sum() / (N * FLAGS["max_completion_length"]),
        "padded divisor": x.mean(),
        "width alone": x.sum() / T,
        "token sum": x.sum(1).mean(),
        "mean of micro-batch means": torch.stack(means).mean(),
    }
    factors = {"accumulation undivided": MICRO_BATCHES, "accumulation divided twice": 1 / MICRO_BATCHES}
    return _pick(faults, totals, x.sum() / mask.sum()) * _pick(faults, factors, 1)


def loss(t, A, faults, beta):
    logps = t["logps"]
    old = t["sampler_logps" if "sampler as old" in faults else "old_logps"]
    mask = _mask(t, faults)
    log_ratio = logps - old
    policy = _policy(logps, old, log_ratio, A.reshape(len(mask), -1), mask, faults)
    policy = policy * _sampler_correction(old, t.get("sampler_logps", old), mask, faults)
    kl = _kl(logps, t["ref_logps"], log_ratio, faults)
    kl_apart = 0
    if "KL by sequence" in faults:
        kl_apart = beta * ((kl * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)).mean()
        kl = 0
    bonus = 0.01 * t["entropy"] if "entropy bonus" in faults else 0
    terms = (policy + beta * kl - bonus) * mask
    return _total(terms, mask, t.get("micro_batch"), faults) + kl_apart


def step(t, faults=(), beta=0.1):
    """The trainer's advantages and loss, as `probe` asks for them."""
    A = _advantages(t["rewards"], t["group"], t["completion_mask"], faults)
    if "KL to go" in faults:
        k1 = (t["old_logps"] - t["ref_logps"]) * t["completion_mask"]
        A = A[:, None] - beta * (k1.sum(1, keepdim=True) - k1.cumsum(1) + k1)
    return {"advantages": A, "loss": loss(t, A, faults, beta)}


def recorded(t, faults=(), beta=0.1):
    """The inputs `t`, with the trainer's results on them."""
    logps = t["logps"].clone().requires_grad_()
    results = step(t | {"logps": logps}, faults, beta)
    [results["logps_grad"]] = torch.autograd.grad(results["loss"], logps)
    return t | {name: x.detach() for name, x in results.items()}


def trace(seed, dtype=torch.float32, faults=(), beta=0.1, rows=16, width=12, rewards="mixed", drift=0.3):
    """One step on random inputs, with every operation done in `dtype`."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def near(logps, spread):
        return (logps + spread * normal(rows, width)).clamp(max=0)

    lengths = torch.randint(1, width + 1, (rows, 1), generator=generator)
    kinds = {"mixed": normal(rows), "binary": (normal(rows) > 0.5).double(), "close": 10 + normal(rows) / 10}
    inputs = {"rewards": kinds[rewards], "completion_mask": torch.arange(width) < lengths}
    inputs["rewards"][seed % rows] = torch.nan
    logps = -2 * normal(rows, width).abs()
    inputs |= {"logps": logps, "old_logps": near(logps, drift), "ref_logps": near(logps, drift)}
    ids = {"group": torch.randperm(rows, generator=generator) // GROUP_SIZE}
    if {"truncated weights", "masked weights", "sampler as old"} & set(faults):
        inputs["sampler_logps"] = near(inputs["old_logps"], 0.5)
    if "capped KL" in faults:  # a few tokens far from the reference
        inputs["ref_logps"] = inputs["ref_logps"].where(logps > -3, logps * 0.1)
    if "entropy bonus" in faults:
        inputs["entropy"] = normal(rows, width).abs()
    if "uneven micro-batches" in faults:
        ids["micro_batch"] = torch.arange(rows) ** 2 // (5 * rows)
    return recorded({name: x.to(dtype) for name, x in inputs.items()} | ids, faults, beta)


# ---------------------------------------------------------------------------- measuring the kit

# A correct trainer makes one choice from each list. Its flags tell the kit of that.
_CHOICES = [
    [None, "batch std", "no std"],
    [None, "sequence mean", "constant divisor"],
    [None, "GSPO", "clip higher"],
    [None, "plain k3"],
]
_FLAGS_OF = {
    "batch std": {"scale_rewards": "batch"},
    "no std": {"scale_rewards": "none"},
    "sequence mean": {"loss_type": "grpo"},
    "constant divisor": {"loss_type": "dr_grpo"},
    "GSPO": {"importance_sampling_level": "sequence"},
    "clip higher": {"epsilon_high": 0.28},
    "plain k3": {"use_bias_correction_kl": False},
}
_CORRECT_TRACES = 200
_SEEDS = (1, 2, 3)  # the tests use 0


def raises_a_false_alarm(seed, dtype):
    """On a correct trace of a random size and objective."""
    rng = random.Random(seed)
    chosen = [rng.choice(choices) for choices in _CHOICES]
    conventions = [name for name in chosen if name]
    rows = rng.choice([4, 16, 64])
    width = rng.choice([3, 16, 200])
    drift = rng.choice([0, 0.02, 0.3])
    beta = rng.choice([0, 0.04, 1])
    rewards = rng.choice(["mixed", "binary", "close"])
    flags = FLAGS | {"beta": beta}
    for name in conventions:
        flags |= _FLAGS_OF[name]
    arrays = trace(seed, dtype, conventions, beta, rows, width, rewards, drift)
    try:
        return not check(arrays, **flags).ok
    except UserError:  # that is right only for a step that teaches nothing
        return bool(arrays["advantages"].any())


def outcome(seed, dtype, faults):
    """What the kit makes of these faults."""
    verdict = check(trace(seed, dtype, faults), **FLAGS)
    causes = "\n".join(verdict.causes)
    is_named = [FAULTS[fault] in causes for fault in faults]
    if all(is_named):
        finds_a_bug = any(finding.kind == "bug" for finding in verdict.findings)
        has_a_bug = any(fault in BUGS for fault in faults)
        return "named" if finds_a_bug == has_a_bug else "of the wrong kind"
    if verdict.ok:
        return "unnoticed"
    if any(is_named):
        return "partly named"
    return "misnamed" if causes else "unexplained"


def _print_outcomes(dtype, cases):
    started = time.process_time()
    counts = Counter()
    missed = set()
    for faults, seed in product(cases, _SEEDS):
        result = outcome(seed, dtype, faults)
        counts[result] += 1
        if result != "named":
            missed.add(" + ".join(faults))
    seconds = (time.process_time() - started) / counts.total()
    results = ", ".join(f"{n} {result}" for result, n in counts.most_common())
    print(f"  {counts.total()} traces with {len(cases[0])} planted: {results}; {seconds:.2f} s each")
    if missed:
        print(f"    not always named: {', '.join(sorted(missed))}")


def main():
    torch.set_num_threads(1)  # the times are one core's
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        false_alarms = sum(raises_a_false_alarm(seed, dtype) for seed in range(_CORRECT_TRACES))
        print(f"{dtype}: {false_alarms} false alarms in {_CORRECT_TRACES}")
        _print_outcomes(dtype, [(fault,) for fault in FAULTS])
        _print_outcomes(dtype, PAIRS)
    for name, (beta, faults) in TRAINERS.items():
        arrays = trace(1, torch.float32, faults, beta, rows=128, width=1024)
        started = time.process_time()
        verdict = check(arrays)
        seconds = time.process_time() - started
        print(f"128 × 1,024 like {name}: explained {verdict.explained} in {seconds:.1f} s")


if __name__ == "__main__":
    main()
