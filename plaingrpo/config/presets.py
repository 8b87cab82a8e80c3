"""Named sets of options: other trainers' objectives, for --like."""

from plaingrpo import Values

_PLAIN_KL: Values = {"use_bias_correction_kl": False}
_CAPPED_KL: Values = {**_PLAIN_KL, "kl_cap": 10.0}

# Each trainer's default objective, at the version that docs/objectives.md names, as a change from ours.
# A preset is a baseline, so it never follows a new version of its trainer. That gets a new name.
PRESETS: dict[str, Values] = {
    "verl": {"normalizer": "micro_batch", "std_epsilon": 1e-6, "delta": 3.0, "beta": 0.001, **_CAPPED_KL},
    "verl_0_9": {"std_epsilon": 1e-6, "delta": 3.0, "beta": 0.001, **_CAPPED_KL},
    "skyrl": {"std_epsilon": 1e-6, "beta": 0.001, "kl_normalizer": "sequence", **_CAPPED_KL},
    "slime": {"loss_type": "grpo", "std_epsilon": 1e-6},
    "open_instruct": {
        "scale_rewards": "none",
        "epsilon_high": 0.272,
        "beta": 0.05,
        "vllm_importance_sampling_correction": True,
        "vllm_importance_sampling_mode": "token_truncate",
        "vllm_importance_sampling_clip_max": 2.0,
        "drop_tied_groups": True,
        **_PLAIN_KL,
    },
    "nemo_rl": {
        "baseline": "leave_one_out",
        "std_type": "leave_one_out",
        "std_epsilon": 1e-6,
        "beta": 0.01,
        "kl_estimator": "k3+",
        **_CAPPED_KL,
    },
    "prime_rl": {
        "loss_type": "dppo",
        "scale_rewards": "none",
        "use_sampler_logps": True,
        "drop_tied_groups": True,
    },
    "openrlhf": {
        "std_epsilon": 1e-9,
        "beta": 0.01,
        "kl_in": "advantages",
        "kl_estimator": "k1",
        **_CAPPED_KL,
    },
    "paper": {"loss_type": "grpo", "beta": 0.04, **_PLAIN_KL},
    "dapo": {"epsilon_high": 0.28, "dynamic_sampling": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
}
PRESET_NOTES = {
    "verl": "--like verl is verl at commit b178a3cd5, which takes a mean of micro-batch means. "
    "verl 0.9 takes the mean over all tokens: for that, give --like verl_0_9."
}
