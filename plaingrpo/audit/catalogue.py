"""Every part in which trainers differ, in words. formulas.py computes them.

An objective is a dict of slots, such as {"baseline": "mean", "epsilon": 0.2, ...}. A slot that is named like
an option of Config is that option. The rest are the audit's own: rarer conventions, and known bugs.
"""

from typing import Any, NamedTuple

from plaingrpo.config import Config
from plaingrpo.variants import POLICIES

Slots = dict[str, Any]

# The kinds of finding.
BUG = "bug"
CONVENTION = "convention"
VALUE = "value"  # only the logged loss changes

CLIP_MAX = "vllm_importance_sampling_clip_max"
CLIP_MIN = "vllm_importance_sampling_clip_min"


class Part(NamedTuple):
    """One choice for a slot, or a slot that holds a number."""

    whose: str  # the trainers whose convention it is, or BUG, or VALUE
    text: str  # {} stands for the slot's number
    flags: str = ""  # that make the reference compute it


# For each slot its choices, or one Part if it holds a number. In the audit's own, the first is the right one.
_Table = dict[str, dict[Any, Part] | Part]
_SILENT = Part("", "")  # a choice that is never a finding
_MOST = "most trainers"
_ROUNDED = Part(BUG, "equal rewards get an advantage: their mean's rounding error, over a tiny epsilon")

# ---------------------------------------------------------------------------- the advantage

ADVANTAGE: _Table = {
    "baseline": {
        "mean": Part(_MOST, "the baseline is the group's mean", "--baseline mean"),
        "leave_one_out": Part("RLOO, NeMo-RL", "the baseline is leave-one-out", "--baseline leave_one_out"),
        "none": Part(BUG, "the group's mean is not subtracted from the rewards"),
    },
    "scale_rewards": {
        "group": Part(_MOST, "each group is divided by its own std", "--scale_rewards group"),
        "batch": Part("Lite PPO", "the std is the whole batch's", "--scale_rewards batch"),
        "none": Part("Dr. GRPO, open-instruct, prime-rl", "no std divides", "--scale_rewards none"),
    },
    "std_type": {
        "sample": Part(_MOST, "the std divides by n - 1", "--std_type sample"),
        "population": Part("GRPO-Zero", "the population standard deviation is used", "--std_type population"),
        "leave_one_out": Part("NeMo-RL", "the std is that of the other rewards", "--std_type leave_one_out"),
    },
    "std_epsilon": Part(
        "TRL 1e-4; verl, SkyRL, slime 1e-6; OpenRLHF 1e-9",
        "the epsilon that is added to the standard deviation is {}",
        "--std_epsilon {}",
    ),
    "whiten_advantages": {
        False: Part(_MOST, "the advantages are not whitened", "--whiten_advantages false"),
        True: Part(
            "REINFORCE++", "the advantages are whitened over the batch's tokens", "--whiten_advantages"
        ),
    },
    "scaling": {
        "std": _SILENT,
        "root": Part(
            "as in layer normalisation", "the epsilon is added to the variance, under the square root"
        ),
        "mean": Part(
            "MaxRL", "the advantages are divided by the group's mean, in place of its standard deviation"
        ),
        "variance": Part(BUG, "the advantages are divided by the variance, not by the standard deviation"),
        "mean_only": Part(BUG, "only the mean is divided by the std, as in R - mean / std"),
        "negated": Part(BUG, "the advantages have the wrong sign"),
    },
    "grouping": {
        "ids": _SILENT,
        "runs": Part(BUG, "completions are grouped by position, in consecutive runs, not by their group id"),
        "tiled": Part(BUG, "completions are grouped by position, as if the prompts were tiled, not by id"),
        "batch": Part(BUG, "the baseline is the mean of the whole batch, not of each group"),
    },
    "unscored": {
        "left_out": _SILENT,
        "0": Part(BUG, "an unscored reward (None or NaN) counts as 0"),
        "1": Part(BUG, "an unscored reward (None or NaN) counts as 1"),
    },
    "masked_rows": {
        "counted": _SILENT,
        "left_out": Part("NeMo-RL", "fully masked completions are left out of their group's baseline"),
    },
    "lone_group": {
        "zero": _SILENT,
        "reward": Part("verl, SkyRL", "a group of one has mean 0 and std 1, so its advantage is its reward"),
    },
    "tied_groups": {
        "zero": _SILENT,
        "rounded": _ROUNDED,
    },
    "kl_in_rewards": Part("verl, as an option", "{} × a completion's summed k1 comes off its reward"),
    "kl_in_advantages": Part(
        "OpenRLHF",
        "{} × k1, summed to the end of the completion, comes off each token's advantage",
        "--beta {} --kl_in advantages --kl_estimator k1",
    ),
}

# ---------------------------------------------------------------------------- the policy term

_CORRECTIONS = {
    mode: Part(
        "open-instruct; an option in TRL, verl, slime and OpenRLHF",
        "the policy term is multiplied by the old policy's ratio to the sampler",
        f"--vllm_importance_sampling_correction --vllm_importance_sampling_mode {mode}",
    )
    for mode in ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
}
_RIGHT_RATIO = "It should be exp(logps - old_logps)"

POLICY: _Table = {
    "policy": {
        "clip": Part(_MOST, "the policy term is PPO's", "--loss_type dapo"),
        "cispo": Part("MiniMax", "the policy term is CISPO's", "--loss_type cispo"),
        "sapo": Part("Qwen", "a sigmoid gate stands in for the clip", "--loss_type sapo"),
        "dppo": Part(
            "prime-rl", "tokens whose probability has moved too far are dropped", "--loss_type dppo"
        ),
        "unclipped": Part("plain importance sampling", "the ratio is never clipped"),
        "reinforce": Part("GRPO-Zero, nanochat", "the policy term is plain REINFORCE, -A log π"),
        "no_minimum": Part(
            BUG,
            "the ratio is clipped without the minimum, so tokens that moved the wrong way get no gradient",
        ),
        "maximum": Part(BUG, "clipping takes the maximum of the two terms, not the minimum"),
        "capped": Part(
            BUG, "the ratio is capped whatever the advantage's sign, so no token above the cap has a gradient"
        ),
    },
    "importance_sampling_level": {
        "token": Part(_MOST, "each token has its own ratio", "--importance_sampling_level token"),
        "sequence": Part(
            "GSPO", "a completion has one ratio, the geometric mean", "--importance_sampling_level sequence"
        ),
    },
    "ratio": {
        "old": _SILENT,
        "product": Part("sequence-level PPO", "a completion has one ratio, the product of its token ratios"),
        "inverted": Part(BUG, "the ratio is upside down: old over new"),
        "ignored": Part(BUG, "old_logps are ignored, so the ratio is always 1"),
        "reference": Part(BUG, "the ratio is taken against the reference, not the old policy"),
        "quotient": Part(BUG, f"the ratio divides the log-probs, as in logps / old_logps. {_RIGHT_RATIO}"),
        "exp_of_quotient": Part(
            BUG, f"the ratio divides the log-probs, as in exp(logps / old_logps). {_RIGHT_RATIO}"
        ),
        "no_exp": Part(BUG, f"the ratio lacks its exp, as in logps - old_logps. {_RIGHT_RATIO}"),
        "difference": Part(
            BUG, f"the ratio subtracts the probabilities, as in exp(logps) - exp(old_logps). {_RIGHT_RATIO}"
        ),
    },
    "use_sampler_logps": {
        False: Part(_MOST, "the ratio is taken against old_logps", "--use_sampler_logps false"),
        True: Part("prime-rl", "the ratio is taken against the sampler", "--use_sampler_logps"),
    },
    "epsilon": Part("0.2 in most trainers", "the clip's epsilon is {}", "--epsilon {}"),
    "epsilon_high": Part(
        "DAPO 0.28, open-instruct 0.272", "the upper limit is set by {}", "--epsilon_high {}"
    ),
    "delta": Part("verl 3", "the dual clip, a cap on the ratio for negative advantages, is {}", "--delta {}"),
    "cispo_floor": Part("verl 0.8", "the floor of CISPO's weight is {}", "--cispo_floor {}"),
    "sapo_temperature_pos": Part("SAPO 1", "τ is {} for positive advantages", "--sapo_temperature_pos {}"),
    "sapo_temperature_neg": Part("SAPO 1.05", "τ is {} for negative advantages", "--sapo_temperature_neg {}"),
    "dppo_kl_coef": Part("prime-rl 0.001", "the squared log-ratio weighs {}", "--dppo_kl_coef {}"),
    "correction": {
        "none": Part(_MOST, "there is no sampler correction", "--vllm_importance_sampling_correction false"),
        **_CORRECTIONS,
    },
    CLIP_MAX: Part(
        "open-instruct 2, TRL 3", "the sampler correction's upper bound is {}", f"--{CLIP_MAX} {{}}"
    ),
    CLIP_MIN: Part("OpenRLHF 0.5", "the sampler correction's lower bound is {}", f"--{CLIP_MIN} {{}}"),
    "broadcast": Part(
        BUG, "each completion is trained on all advantages of its micro-batch of {}: N×1 against N?"
    ),
    "logged": {
        "loss": _SILENT,
        "reinforce": Part(VALUE, "the policy term's value is that of plain REINFORCE, -A log p"),
    },
}

# ---------------------------------------------------------------------------- the KL term

KL: _Table = {
    "kl_estimator": {
        "k3": Part(_MOST, "the KL estimator is k3", "--kl_estimator k3"),
        "k1": Part(
            "verl and OpenRLHF, as an option",
            "the KL estimator is k1, whose own gradient is 0 on average",
            "--kl_estimator k1",
        ),
        "k2": Part("verl and OpenRLHF, as an option", "the KL estimator is k2", "--kl_estimator k2"),
        "abs": Part("verl, as an option", "the KL estimator is the absolute log-ratio", "--kl_estimator abs"),
        "k3+": Part("NeMo-RL", "the KL has the value of k3 and the gradient of k2", "--kl_estimator k3+"),
    },
    "use_bias_correction_kl": {
        True: Part(
            "TRL, DeepSeek-V3.2", "the KL is multiplied by the ratio", "--use_bias_correction_kl true"
        ),
        False: Part(
            "the paper, and most trainers", "the KL is plain, with no ratio", "--use_bias_correction_kl false"
        ),
    },
    # A wrong ratio may multiply the KL too. That is the same bug, and not a second finding.
    "kl_ratio": {"right": _SILENT, "policy": _SILENT},
    "kl_cap": Part("verl, SkyRL, NeMo-RL 10", "the cap on a token's KL is {}", "--kl_cap {}"),
    "kl_term": {
        "right": _SILENT,
        "swapped": Part(BUG, "the KL estimator has policy and reference swapped"),
        "old": Part(BUG, "the KL is measured against the old policy, not the reference"),
        "detached": Part(BUG, "the KL term is detached, so it has no gradient"),
        "ratio_detached": Part(
            BUG, "the KL's ratio is detached, so it corrects the value but not the gradient"
        ),
        "quotient": Part(
            BUG, "the KL divides the log-probs: it has ref_logps / logps for exp(ref_logps - logps)"
        ),
        "no_exp": Part(BUG, "the KL lacks its exp: u - u - 1 is always -1"),
    },
}

# ---------------------------------------------------------------------------- the weights

_OFF_BY_ONE = {
    "drops_last": "the stop token, each completion's last, is dropped from the mask (off by one to the left)",
    "drops_first": "the mask is off by one: it drops each completion's first token",
    "shifted": "the mask is off by one: it is shifted to the right",
}
_MASKS = {
    "given": _SILENT,
    **{name: Part(BUG, text) for name, text in _OFF_BY_ONE.items()},
    **{
        f"{name}_only": Part(BUG, f"{text}, while the normaliser uses the right one")
        for name, text in _OFF_BY_ONE.items()
    },
    "one_more": Part(BUG, "the mask is off by one: it takes in a token after the end"),
    "padding": Part(BUG, "padding is not masked out of the loss"),
    "luspo": _SILENT,  # its normaliser tells of it
}

# A normaliser's value is its name, and for some a size: "constant 512". The size stands for {}.
_NORMALIZERS = {
    "token": Part("DAPO, TRL, verl 0.9", "every token weighs the same", "--loss_type dapo"),
    "sequence": Part("the paper, slime", "it is a mean of sequence means", "--loss_type grpo"),
    "constant": Part(
        "Dr. GRPO", "it divides by a constant", "--loss_type dr_grpo --max_completion_length {}"
    ),
    "sum": Part(
        "verl, as an option", "tokens are summed, over the number of completions", "--normalizer sum"
    ),
    "micro_batch": Part(
        "verl, TRL's bnpo",
        "it is a mean of micro-batch means",
        "--normalizer micro_batch --per_device_train_batch_size {}",
    ),
    "sorted_micro_batch": Part(
        "TRL's bnpo", "it is a mean of micro-batch means, on {} completions sorted by length"
    ),
    "micro_batch_ids": Part("verl, TRL's bnpo", "it is a mean of micro-batch means, by the trace's ids"),
    "micro_batch_rows": Part(
        "verl's dynamic batches", "micro-batch means are weighed by their numbers of completions"
    ),
    "micro_batch_width": Part(
        "verl, as an option", "each of {} micro-batch sums is divided by the padded width"
    ),
    "group": Part("DAPO's paper, ScaleRL", "it is a mean of each group's token mean"),
    "live_sequence": Part("verl", "the mean of sequence means leaves out fully masked completions"),
    "untied": Part("dynamic sampling", "the token count leaves out completions whose advantage is 0"),
    "luspo": Part("Liger's luspo", "a completion weighs its length, at every position, padding included"),
    "padded": Part(BUG, "it counts padding: it is completions × the padded width"),
    "longest": Part(BUG, "it is completions × the longest completion"),
    "width": Part(BUG, "it is the padded width alone, without the batch size"),
    "length": Part(BUG, "it is max_completion_length alone, without the batch size"),
    "none": Part(BUG, "there is none: the loss is a plain sum over tokens"),
    "sequence_sum": Part(BUG, "the sequence means are summed, without the batch size"),
}
TRAINED_NORMALIZERS = ("token", "sequence", "constant", "sum", "micro_batch")  # those that grpo.py has
_KL_NORMALIZERS = {
    name: Part(
        "SkyRL", f"the KL has its own normaliser: {_NORMALIZERS[name].text}", f"--kl_normalizer {name}"
    )
    for name in TRAINED_NORMALIZERS
}

WEIGHTS: _Table = {
    "mask": _MASKS,
    "drop_tied_groups": {
        False: Part(_MOST, "tied groups stay in the loss and its normaliser", "--drop_tied_groups false"),
        True: Part(
            "open-instruct, prime-rl",
            "tied groups are left out of the loss and its normaliser",
            "--drop_tied_groups",
        ),
    },
    "normalizer": {name: x._replace(text=f"the normaliser: {x.text}") for name, x in _NORMALIZERS.items()},
    "kl_normalizer": {
        None: Part(_MOST, "the KL has the policy term's normaliser", "--kl_normalizer none"),
        **_KL_NORMALIZERS,
    },
    "beta": Part("verl 0.001, the paper 0.04", "the KL term weighs {}", "--beta {}"),
    "kl_sign": {"added": _SILENT, "subtracted": Part(BUG, "the KL term has the wrong sign")},
    "entropy_coef": Part("an option in TRL and verl", "an entropy bonus weighs {}", "--entropy_coef {}"),
    "entropy_mean": {
        "token": _SILENT,
        "policy": Part("verl", "the entropy bonus has the policy term's normaliser"),
    },
    "factor": Part(BUG, "the loss and the gradient are {} the reference, a constant factor"),
    "logged_factor": Part(VALUE, "the logged loss is {} the one that was differentiated"),
}

PARTS = ADVANTAGE | POLICY | KL | WEIGHTS

# ---------------------------------------------------------------------------- around the objective

ROUNDED_TIE = "tied_groups=rounded"  # most trainers with an epsilon of 1e-6 or less have it

# The bugs that lie in a trainer's wiring, by the ids of their findings.
WIRING = {
    "logps=no_temperature": "the temperature is missing from the log-probs",
    "logps=temperature_twice": "the temperature is applied twice",
    "logps=unshifted": "the targets are shifted by one: each token is scored at its own position",
    "logps=shifted_twice": "the targets are shifted by one too many",
    "logps=extra_bos": "BOS is doubled, or there is one that prompt_ids lack",
    "logps=no_bos": "BOS is missing",
    "logps=temperature": "the log-probs match with --temperature {}",
    "logps=padding": "the prompts' padding is attended to: is the attention mask passed?",
    "logps=masked_by_value": "a prompt's own EOS is masked out as padding: is the mask made from the ids?",
    "logps=invented_eos": "a cut-off completion is trained on an EOS that was never drawn",
    "logps=leakage": "packed sequences attend to each other: there is leakage across their boundaries",
    "logps=dropout": "dropout is on in sampling or scoring, so the log-probs are not those of the policy",
    "logps=unnamed": "the gradient is no weighted sum of the gradients of the sampled tokens' log-probs",
    "gradient=nan": "the gradient is not finite",
    "gradient=none": "the optimizer gets no gradient: does it hold a copy, or is the loss detached?",
    "gradient=clipped": "the gradient was clipped, and is not what is expected: turn the clip off to see why",
    "gradient=partial": "some weights lack their gradient, or have another loss's",
    "objective=accumulation": "the gradient depends on the micro-batches: is the divisor the whole update's?",
    "objective=changes": "the objective is not that of the first update",
    "objective=reference": "there is a KL term before any update: is the reference not the starting model?",
    "objective=unnamed": "the log-probs are right, but no known objective weighs them so",
    ROUNDED_TIE: _ROUNDED.text,
    "sampler=context": "some draws follow another context: are the KV cache and the positions right?",
    "sampler=stale": "the sampler has the weights from before an update",
    "sampler=temperature": "the sampler has another temperature than the one asked for",
    "sampler=truncated": "the sampler leaves out unlikely tokens: is top-k, top-p or min-p on by default?",
    "sampler=identical": "a group's completions are all the same: is the sampler greedy, or seeded alike?",
    "sampler=unnamed": "the sampler does not draw from the policy",
    "optimizer=weights": "an update does not start from the weights that the one before it left",
    "optimizer=state": "the optimizer loses its state between two updates",
    "optimizer=rate": "the learning rate is not the constant one that was asked for",
    "loop=raises": "the trainer raised an exception",
    "loop=counts": "the optimizer does not get the updates, or the reward the groups, that were asked for",
    "data=repeated": "a batch has the same prompts as an earlier one",
    "logs=mode": "an evaluation is not logged as one, or is mixed with training: is the mode restored?",
    "logs=rewards": "the logged rewards are not the means of those that were given",
}

# ---------------------------------------------------------------------------- reading the tables


def slots_of(cfg: Config) -> Slots:
    """The objective that these options stand for."""
    slots = {}
    for name, entry in PARTS.items():
        right = 0.0 if isinstance(entry, Part) else next(iter(entry))
        slots[name] = getattr(cfg, name, right)
    is_corrected = cfg.vllm_importance_sampling_correction
    return slots | {
        "policy": cfg.loss_type if cfg.loss_type in POLICIES else "clip",
        "correction": cfg.vllm_importance_sampling_mode if is_corrected else "none",
        "normalizer": _with_size(cfg.normalizer_in_use, cfg),
        "kl_normalizer": _with_size(cfg.kl_normalizer, cfg),
        "beta": cfg.beta if cfg.kl_in == "loss" else 0.0,
        "kl_in_advantages": cfg.beta if cfg.kl_in == "advantages" else 0.0,
        "factor": 1.0,
        "logged_factor": 1.0,
    }


def _with_size(normalizer: str | None, cfg: Config) -> str | None:
    if normalizer == "constant":
        return f"constant {cfg.max_completion_length}"
    if normalizer == "micro_batch":
        return f"micro_batch {cfg.per_device_train_batch_size}"
    return normalizer


def part_of(slot: str, value: Any) -> Part:
    """The entry for a slot that has this value."""
    entry = PARTS[slot]
    if isinstance(entry, Part):
        return entry
    return entry[value.partition(" ")[0] if isinstance(value, str) else value]


def changed_slots(slots: Slots, reference: Slots) -> list[str]:
    """The slots in which an objective differs from the reference, each of which is a finding."""
    return [slot for slot, value in slots.items() if value != reference[slot] and part_of(slot, value).text]


def key_of(slots: Slots) -> tuple[Any, ...]:
    """For a dict of objectives. They all have their slots in one order."""
    return tuple(slots.values())
