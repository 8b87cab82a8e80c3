"""Somebody else's trainer, with switches for faults. It shares no code with the audit kit.

`make bench-audit` runs this file, and prints the kit's false alarms and its diagnosis rate.
"""

import random
import time

import torch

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
    "accumulation divided twice": "1/4 of the reference",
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
}
PAIRS = [
    ("population std", "sequence mean"),
    ("None as 0", "grouped by position"),
    ("no minimum", "token sum"),
    ("stop token dropped", "k2"),
    ("accumulation undivided", "no clipping"),
]
FLAGS = {"beta": 0.1, "max_completion_length": 16}


def _advantages(rewards, group, faults):
    if "None as 0" in faults or "None as 1" in faults:
        rewards = rewards.nan_to_num(float("None as 1" in faults))
    if "grouped by position" in faults:
        group = torch.arange(len(group)) // (len(group) // len(group.unique()))
    group = group * 0 if "batch baseline" in faults else group
    A, scored = torch.zeros_like(rewards), ~rewards.isnan()
    for g in group.unique():
        rows = (group == g) & scored
        r = rewards[rows]
        if len(r) < 2:
            continue
        std = (
            rewards[scored].std()
            if "batch std" in faults
            else r.std(correction=int("population std" not in faults))
        )
        divisors = {
            "variance": std**2 + 1e-4,
            "no std": 1,
            "small epsilon": std + 1e-8,
            "large epsilon": std + 1e-2,
        }
        divisors["epsilon under the root"] = (std**2 + 1e-4).sqrt()
        baseline = (r.sum() - r) / (len(r) - 1) if "leave one out" in faults else r.mean()
        A[rows] = (r - baseline) / next((divisors[f] for f in faults if f in divisors), std + 1e-4)
    return A


def _loss(logps, old, ref, A, mask, faults, beta):
    def pick(table, default):
        return next((table[fault] for fault in faults if fault in table), default)

    column, (N, T), A = torch.zeros_like(mask[:, :1]), mask.shape, A[:, None]
    masks = {"stop token dropped": torch.cat([mask[:, 1:], column], 1), "padding trained": mask * 0 + 1}
    mask = pick(masks | {"mask shifted": torch.cat([column, mask[:, :-1]], 1)}, mask)
    n, step = mask.sum(1, keepdim=True), logps - old
    summed = (step * mask).sum(1, keepdim=True)
    ratio = pick(
        {"product ratio": summed, "GSPO": summed / n.clamp(min=1), "old ignored": logps - logps.detach()},
        step,
    ).exp()
    clipped = ratio.clamp(0.8, 1.28 if "clip higher" in faults else 1.2)
    policy = pick(
        {"no minimum": -clipped * A, "no clipping": -ratio * A}, torch.max(-ratio * A, -clipped * A)
    )
    u = ref - logps
    k3, correction = u.exp() - u - 1, step.exp()
    kls = {"k1": -u, "k2": u * u / 2, "k3 swapped": (-u).exp() + u - 1, "plain k3": k3}
    kl = pick(kls | {"KL detached": (k3 * correction).detach(), "KL missing": 0}, k3 * correction)
    x = (policy + beta * kl) * mask
    means = [part.sum() / m.sum().clamp(min=1) for part, m in zip(x.chunk(4), mask.chunk(4), strict=True)]
    totals = {
        "sequence mean": (x.sum(1, keepdim=True) / n.clamp(min=1)).mean(),
        "constant divisor": x.sum() / (N * 16),
        "padded divisor": x.mean(),
        "width alone": x.sum() / T,
        "token sum": x.sum(1).mean(),
        "mean of micro-batch means": torch.stack(means).mean(),
    }
    factor = pick({"accumulation undivided": 4, "accumulation divided twice": 0.25}, 1)
    return pick(totals, x.sum() / mask.sum()) * factor


def trace(seed, dtype=torch.float32, faults=(), beta=0.1, rows=16, width=12, rewards="mixed", drift=0.3):
    """One step, with every operation done in `dtype`."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    lengths = torch.randint(1, width + 1, (rows, 1), generator=generator)
    r = {"mixed": normal(rows), "binary": (normal(rows) > 0.5).double(), "close": 10 + normal(rows) / 10}[
        rewards
    ]
    r[seed % rows] = torch.nan
    logps = -2 * normal(rows, width).abs()
    inputs = {"rewards": r, "completion_mask": torch.arange(width) < lengths, "logps": logps}
    inputs |= {
        name: (logps + drift * normal(rows, width)).clamp(max=0) for name in ("old_logps", "ref_logps")
    }
    t = {name: x.to(dtype) for name, x in inputs.items()}
    t["group"] = torch.randperm(rows, generator=generator) // 4
    t["advantages"], leaf = _advantages(t["rewards"], t["group"], faults), t["logps"].clone().requires_grad_()
    loss = _loss(leaf, t["old_logps"], t["ref_logps"], t["advantages"], t["completion_mask"], faults, beta)
    return t | {"loss": loss.detach(), "logps_grad": torch.autograd.grad(loss, leaf)[0]}


def raises_a_false_alarm(seed, dtype):
    """A correct trace of a random size and objective."""
    rng = random.Random(seed)
    conventions = [
        rng.choice([{}, {"batch std": ("scale_rewards", "batch")}, {"no std": ("scale_rewards", "none")}]),
        rng.choice(
            [{}, {"sequence mean": ("loss_type", "grpo")}, {"constant divisor": ("loss_type", "dr_grpo")}]
        ),
        rng.choice(
            [{}, {"GSPO": ("importance_sampling_level", "sequence")}, {"clip higher": ("epsilon_high", 0.28)}]
        ),
        rng.choice([{}, {"plain k3": ("use_bias_correction_kl", False)}]),
    ]
    chosen = {name: flag for convention in conventions for name, flag in convention.items()}
    sizes = {
        "rows": rng.choice([4, 16, 64]),
        "width": rng.choice([3, 16, 200]),
        "drift": rng.choice([0, 0.02, 0.3]),
    }
    beta = rng.choice([0, 0.04, 1])
    arrays = trace(seed, dtype, list(chosen), beta, rewards=rng.choice(["mixed", "binary", "close"]), **sizes)
    return not check(arrays, **FLAGS | {"beta": beta} | dict(chosen.values())).ok


def outcome(seed, dtype, faults):
    verdict = check(trace(seed, dtype, faults), **FLAGS)
    if all(any(FAULTS[fault] in cause for cause in verdict.causes) for fault in faults):
        return "named"
    partly = any(FAULTS[fault] in cause for cause in verdict.causes for fault in faults)
    return (
        "unnoticed"
        if verdict.ok
        else "partly named"
        if partly
        else "misnamed"
        if verdict.causes
        else "unexplained"
    )


def main():
    kinds = ["named", "partly named", "unexplained", "misnamed", "unnoticed"]
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        print(f"{dtype}: {sum(raises_a_false_alarm(seed, dtype) for seed in range(200))} false alarms in 200")
        for cases in ([(fault,) for fault in FAULTS], PAIRS):
            started = time.perf_counter()
            results = [(outcome(seed, dtype, faults), faults) for faults in cases for seed in range(10)]
            counts = ", ".join(f"{sum(result == kind for result, _ in results)} {kind}" for kind in kinds)
            seconds = (time.perf_counter() - started) / len(results)
            print(f"  {len(results)} traces with {len(cases[0])} planted: {counts}; {seconds:.2f} s each")
            if missed := sorted({" + ".join(faults) for result, faults in results if result != "named"}):
                print(f"    not always named: {', '.join(missed)}")


if __name__ == "__main__":
    main()
