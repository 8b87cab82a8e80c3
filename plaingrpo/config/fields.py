"""Every option, with its default, its help and its limit."""

from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any, Literal

from plaingrpo.config.options import Limit, option
from plaingrpo.program import SHIPPED
from plaingrpo.tasks.built_in import recipes_of

_FROM_0: Limit = "at least 0", lambda x: x >= 0
_FROM_1: Limit = "at least 1", lambda x: x >= 1
_ABOVE_0: Limit = "above 0", lambda x: x > 0
_SHARE: Limit = "above 0 and at most 1", lambda x: 0 < x <= 1
_UP_TO_1: Limit = "from 0 to 1", lambda x: 0 <= x <= 1
_DECAY: Limit = "at least 0 and below 1", lambda x: 0 <= x < 1
_AMOUNT: Limit = "a whole number, or a share below 1", lambda x: x >= 0 and (x < 1 or x % 1 == 0)
_EVERY: Limit = "a whole number above 0, or a share below 1", lambda x: x > 0 and (x < 1 or x % 1 == 0)
_GROUP: Limit = "at least 2, since a group needs something to compare", lambda x: x >= 2
_STEPS: Limit = "at least 0, or -1 to count epochs", lambda x: x >= -1
_DATE: Limit = "a date such as 2026-01-31", date.fromisoformat
_TRACKERS: Limit = "tensorboard, wandb or both", lambda x: set(x) <= {"tensorboard", "wandb"}
_TINY: Limit = "at least 1e-30, or it may round to 0", lambda x: x >= 1e-30

_FITS_FLOAT32 = 1e38
_MILLION = 10**6  # of things that are held in memory at once
_BILLION = 10**9  # of things that come one after another

# Code asks for these two topics: a new --like replaces all of the first, and the second changes no number.
OBJECTIVE = "Objective"
RUN_FOLDER = "The run folder"

# One function for each heading of --help.
_option = partial(option, most=_FITS_FLOAT32)
_data = partial(_option, topic="Model and data")
_sft = partial(_option, topic="Demonstrations", serves="sft_file")
_reward = partial(_option, topic="Rewards")
_sampling = partial(_option, topic="Sampling")
_loss = partial(_option, topic=OBJECTIVE)
_correction = partial(_loss, serves="vllm_importance_sampling_correction")
_kl = partial(_loss, serves="beta")
_sync = partial(_loss, serves="sync_ref_model")
_batch = partial(_option, topic="Batches")
_size = partial(_batch, most=_MILLION)
_adam = partial(_option, topic="Optimizer")
_eval = partial(_option, topic="Evaluation", serves="eval_file")
_best = partial(_eval, serves="load_best_model_at_end")
_folder = partial(_option, topic=RUN_FOLDER, free=True)
_model = partial(_option, topic="Hardware and LoRA")
_more = partial(_option, topic="Images, episodes, ranks")

_Task = Literal["sort", "addition", "gsm8k", "shapes", "guess"]
_Files = str | list[str] | None
_Dtype = Literal["float32", "float64", "bfloat16"]
_Schedule = Literal["linear", "cosine", "cosine_with_min_lr", "constant", "constant_with_warmup"]
_Like = Literal[
    "verl", "verl_0_9", "skyrl", "slime", "open_instruct", "nemo_rl", "prime_rl", "openrlhf",
    "paper", "dapo", "dr_grpo",
]  # fmt: skip
_LossType = Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "dppo"]
_Normalizer = Literal["token", "sequence", "constant", "sum", "micro_batch"]
_Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


@dataclass(frozen=True, kw_only=True)
class Fields:
    """The fields of Config. Each is `topic(default, help, limit, **rules)`, as `option` explains.

    A `free` option may change on --resume. For files, functions and batch sizes, what they lead to may not.
    """

    program = SHIPPED  # the grpo.py whose code runs
    recipes = recipes_of(SHIPPED)

    task: _Task | None = _data(None, "a built-in task, which brings its data and a recipe of options")
    model: str | None = _data(None, "a Hugging Face folder or hub name", free=True)
    model_revision: str | None = _data(None, "a branch, tag or commit on the hub", needs="model", free=True)
    train_file: _Files = _data(
        None, "the training data: files, globs or folders, here or at hf://datasets/...", free=True
    )
    eval_file: _Files = _data(None, "held-out data; several files are scored separately", free=True)
    eval_holdout: float = _data(0.0, "hold out this many training rows; below 1, this share", _AMOUNT)
    prompt_column: str | None = _data(
        None, "the prompt's column, such as task or extra.task; by default detected"
    )
    answer_column: str | None = _data(None, "the right answer's column; by default detected")
    prompt_template: str | None = _data(None, 'builds the prompt from columns: "Make {target} from {nums}"')
    system_prompt: str | None = _data(None, 'for chats that have none; "" also drops the template\'s own')
    chat_template_path: str | None = _data(None, "a jinja file that replaces the model's template", free=True)
    chat_template: str | None = _data(None, "jinja text that replaces the model's template", free=True)
    chat_template_kwargs: dict[str, Any] | None = _data(None, "variables for the chat template, as JSON")
    chat_template_date: str | None = _data(
        None, "the date that a template writes as today's", _DATE, free=True
    )
    max_prompt_length: int | None = _data(
        None, "cut longer prompts to this many tokens, keeping their end and the chat's markers", _FROM_1
    )
    replay: str | None = _data(None, "train on the groups in this rollouts.jsonl; do not sample", free=True)

    sft_file: _Files = _sft(None, "demonstrations, for supervised steps before GRPO", free=True, serves=None)
    sft_steps: int | None = _sft(
        None,
        "supervised steps; by default three passes over sft_file, or a tiny task's own number",
        _FROM_0,
        most=_BILLION,
    )
    sft_batch_size: int = _sft(8, "rows of sft_file in a step, over all ranks", _FROM_1, most=_MILLION)
    sft_learning_rate: float | None = _sft(
        None, "the supervised steps' peak learning rate; by default 2e-5, or 2e-3 on a tiny task", _ABOVE_0
    )

    reward: list[str] | None = _reward(
        None,
        "the reward functions: built-in names or file.py:function; by default the built-in answer",
        free=True,
    )
    reward_weights: list[float] | None = _reward(None, "one for each reward; by default all 1")
    main_reward: str | None = _reward(
        None, "the reward that says whether an answer is right, for dynamic sampling and pass@k"
    )
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = _reward(
        "sum_then_normalize", "add the rewards first, or first normalize each within its group (GDPO)"
    )

    num_generations: int = _sampling(
        8, "completions for each prompt: the size of a group", _GROUP, most=_MILLION
    )
    max_completion_length: int = _sampling(512, "the most tokens in a completion", _FROM_1)
    temperature: float = _sampling(1.0, "divides the logits, in sampling and in every log-prob", _ABOVE_0)
    top_k: int = _sampling(0, "sample from the k likeliest tokens; 0 is off", _FROM_0)
    top_p: float = _sampling(1.0, "sample from the likeliest tokens that hold this much probability", _SHARE)
    min_p: float | None = _sampling(None, "drop tokens below this share of the top probability", _UP_TO_1)
    stop_strings: list[str] | None = _sampling(
        None, "text that ends a completion, as the model's stop tokens do"
    )
    sampler_batch_size: int = _sampling(64, "completions decoded together; bounds memory", _FROM_1, free=True)

    like: _Like | None = _loss(None, "that trainer's or paper's objective; other flags override it")
    loss_type: _LossType = _loss("dapo", "chooses the policy term, and the normalizer that goes with it")
    normalizer: _Normalizer | None = _loss(
        None, "how much each token weighs in the loss; by default as loss_type has it"
    )
    baseline: Literal["mean", "leave_one_out"] = _loss(
        "mean", "subtract from a reward its group's mean, or the mean of the group's other rewards"
    )
    scale_rewards: Literal["group", "batch", "none"] = _loss(
        "group", "divide advantages by the rewards' std in the group, or in the batch, or by nothing"
    )
    std_type: Literal["sample", "population", "leave_one_out"] = _loss(
        "sample", "the rewards' std divides by n - 1, or by n, or is that of the other rewards"
    )
    std_epsilon: float = _loss(1e-4, "added to the rewards' std before dividing by it", _FROM_0)
    whiten_advantages: bool = _loss(False, "give advantages mean 0 and variance 1 over the batch's tokens")
    importance_sampling_level: Literal["token", "sequence"] = _loss(
        "token", "a ratio for each token, or their geometric mean for the whole completion (GSPO)"
    )
    epsilon: float = _loss(0.2, "the ratio is clipped below at 1 - epsilon", _FROM_0)
    epsilon_high: float | None = _loss(
        None,
        "the ratio is clipped above at 1 + epsilon_high, which by default equals epsilon. "
        "With cispo it is the cap itself, by default 5",
        _FROM_0,
    )
    delta: float | None = _loss(
        None, "caps the ratio where the advantage is negative: the dual clip", _ABOVE_0
    )
    cispo_floor: float | None = _loss(
        None, "cispo weighs a token by its ratio, but by at least this", _FROM_0
    )
    sapo_temperature_pos: float = _loss(1.0, "how sharp sapo's gate is, for positive advantages", _ABOVE_0)
    sapo_temperature_neg: float = _loss(1.05, "how sharp sapo's gate is, for negative advantages", _ABOVE_0)
    dppo_kl_coef: float = _loss(0.001, "weight of dppo's squared log-ratio", _FROM_0)
    use_sampler_logps: bool = _loss(False, "take the ratio against the sampler's own log-probs")
    vllm_importance_sampling_correction: bool = _loss(
        False,
        "the sampler correction: weigh the policy term by the old policy's probability over the sampler's",
    )
    vllm_importance_sampling_mode: _Correction = _correction(
        "sequence_mask",
        "that weight is a token's or a whole completion's, "
        "and outside its bounds is cut to them (truncate) or is 0 (mask)",
    )
    vllm_importance_sampling_clip_max: float | None = _correction(
        3.0, "the upper bound of the sampler correction", _ABOVE_0
    )
    vllm_importance_sampling_clip_min: float | None = _correction(
        None, "the lower bound of the sampler correction", _FROM_0
    )
    entropy_coef: float = _loss(0.0, "weight of a bonus for the mean entropy of an update's tokens")
    mask_truncated_completions: bool = _loss(False, "do not train on completions that were cut off")
    drop_tied_groups: bool = _loss(
        False, "leave groups with equal rewards out of the loss, and out of its normalizer"
    )
    dynamic_sampling: bool = _loss(False, "replace groups with equal rewards by groups on other prompts")
    dynamic_sampling_rounds: int = _loss(
        4, "the most extra batches that dynamic sampling draws for a step", _FROM_1, serves="dynamic_sampling"
    )
    beta: float = _loss(0.0, "weight of the KL term; at 0 there is no reference model", _FROM_0)
    use_bias_correction_kl: bool = _kl(
        True,
        "multiply the KL term by the ratio, as in equation (4). With k3, that gives "
        "the gradient of each token's KL given its prefix, not of the whole completion's KL",
    )
    kl_estimator: Literal["k3", "k1", "k2", "abs", "k3+"] = _kl(
        "k3",
        "with u = log(reference / policy), these are exp(u) - u - 1; -u; u^2 / 2; abs(u); "
        "and k3's value with k2's gradient",
    )
    kl_cap: float | None = _kl(None, "bounds each token's estimate of the KL", _ABOVE_0)
    kl_normalizer: _Normalizer | None = _kl(
        None, "how much each token weighs in the KL term; by default as in the policy term"
    )
    kl_in: Literal["loss", "advantages"] = _kl(
        "loss",
        "add the KL to the loss, or subtract from a token's advantage the k1 of it and all later tokens",
    )
    sync_ref_model: bool = _loss(False, "now and then, move the reference toward the policy", needs="beta")
    ref_model_mixup_alpha: float = _sync(
        0.6, "how far the reference moves toward the policy in a sync", _SHARE
    )
    ref_model_sync_steps: int = _sync(512, "updates between syncs of the reference", _FROM_1)

    per_device_train_batch_size: int = _size(8, "completions in a micro-batch", _FROM_1, free=True)
    gradient_accumulation_steps: int = _size(1, "micro-batches in an update", _FROM_1, free=True)
    steps_per_generation: int | None = _size(
        None, "micro-batches sampled at once; by default an update's", _FROM_1, free=True
    )
    generation_batch_size: int | None = _size(
        None, "completions sampled at once; by default an update's", _FROM_1
    )
    num_iterations: int = _size(1, "passes over each batch that was sampled", _FROM_1)
    num_train_epochs: float = _batch(3.0, "passes over the prompts", _ABOVE_0, free=True, most=_BILLION)
    max_steps: int = _batch(
        -1, "updates to make, in place of num_train_epochs; 0 only evaluates", _STEPS, free=True
    )
    shuffle_dataset: bool = _batch(True, "a new order of prompts in each epoch")
    skip_tied_groups: bool = _batch(
        True, "completions that the loss gives no gradient get no backward pass; it changes no number"
    )
    seed: int = _batch(42, "for the order of prompts, the samples and new weights", _FROM_0)

    learning_rate: float = _adam(1e-6, "AdamW's learning rate, at its peak", _FROM_0)
    lr_scheduler_type: _Schedule = _adam("linear", "how the learning rate decays")
    lr_scheduler_kwargs: dict[str, Any] | None = _adam(None, "min_lr or min_lr_rate, for cosine_with_min_lr")
    warmup_steps: float = _adam(
        0.0, "updates over which the learning rate rises from 0; below 1, a share of the run", _AMOUNT
    )
    adam_beta1: float = _adam(0.9, "decay of the mean gradient", _DECAY)
    adam_beta2: float = _adam(0.999, "decay of the mean squared gradient", _DECAY)
    adam_epsilon: float = _adam(1e-8, "added to Adam's denominator", _TINY)
    weight_decay: float = _adam(0.0, "applies to matrices, not to norms or biases", _FROM_0)
    max_grad_norm: float = _adam(1.0, "a longer gradient is scaled down to this norm; 0 is off", _FROM_0)

    eval_steps: float | None = _eval(
        None, "updates between evaluations; by default only at the start and the end", _EVERY, free=True
    )
    eval_each_epoch: bool = _eval(False, "evaluate after each epoch instead", free=True)
    num_generations_eval: int | None = _eval(
        None, "completions for each held-out row; by default num_generations", _FROM_1, most=_MILLION
    )
    per_device_eval_batch_size: int = _eval(
        8, "completions evaluated at once, rounded up to whole groups", _FROM_1, free=True
    )
    eval_greedy: bool = _eval(False, "also score one greedy completion for each row")
    pass_threshold: float = _eval(1.0, "the reward at which a completion counts as right in pass@k")
    compute_metrics: str | None = _eval(None, "file.py:function that returns more metrics", free=True)
    batch_eval_metrics: bool = _eval(False, "call compute_metrics on each batch, to save memory", free=True)
    load_best_model_at_end: bool = _eval(False, "make final/ of the best checkpoint", serves=None)
    metric_for_best_model: str | None = _best(None, "the evaluation metric that decides; by default reward")
    greater_is_better: bool | None = _best(None, "by default true, unless the metric's name ends in loss")

    output_dir: str | None = _folder(None, "the run folder; by default a fresh one under runs/")
    run_name: str | None = _folder(None, "begins a fresh folder's name, and names the run in wandb")
    resume: bool = _folder(False, "continue the run in output_dir")
    logging_steps: float = _folder(10, "updates in a metric record", _EVERY)
    logging_each_epoch: bool = _folder(False, "a record for each epoch instead")
    save_steps: float = _folder(500, "updates between checkpoints; the last update is always saved", _EVERY)
    save_each_epoch: bool = _folder(False, "a checkpoint after each epoch instead")
    save_total_limit: int | None = _folder(None, "keep only this many checkpoints, and the best", _FROM_1)
    report_to: list[str] | None = _folder(None, "also send the records to tensorboard or wandb", _TRACKERS)
    disable_tqdm: bool = _folder(False, "no progress bar")
    explain: bool = _folder(False, "print one step, stage by stage, and write nothing")

    device: str | None = _model(
        None, "by default the first there is of cuda, mps and cpu; on the tiny tasks, cpu", free=True
    )
    kernels: Literal["auto", "plain", "fast"] = _model(
        "auto",
        "run the root files' plain definitions, or their fast twins; auto is plain on the tiny tasks only",
        free=True,
    )
    dtype: _Dtype = _model(
        "float32", "the precision to compute in; under bfloat16, trained weights stay float32"
    )
    full_determinism: bool = _model(False, "on a GPU, use only operations that repeat exactly", free=True)
    tf32: bool | None = _model(None, "faster, coarser float32 products on CUDA; by default on under bfloat16")
    activation_checkpointing: bool = _model(False, "less memory, for one more forward pass", free=True)
    lora_r: int = _model(
        0, "train an adapter of this rank instead of the weights; 0 is off", _FROM_0, most=8192
    )
    lora_alpha: float | None = _model(
        None, "scales the adapter by lora_alpha / lora_r; by default twice lora_r", _ABOVE_0, needs="lora_r"
    )
    lora_target_modules: list[str] | None = _model(
        None, "the matrices to adapt, such as q_proj; by default all seven of a block", needs="lora_r"
    )

    image_splitting: bool = _more(False, "cut each image into up to 16 tiles and an overview")
    train_vision_tower: bool = _more(False, "also train the image encoder, which is otherwise frozen")
    env: str | None = _more(None, "file.py:function that answers each turn of an episode", free=True)
    tools: list[str] | None = _more(None, "file.py:function for each tool that the model may call", free=True)
    max_turns: int = _more(8, "the most turns that the model takes in an episode", _FROM_1, serves="env")
    fsdp: bool = _more(False, "under torchrun, shard weights, gradients and optimizer state", free=True)
    sampler_ranks: int = _more(0, "under torchrun, this many ranks only sample", _FROM_0, free=True)
    sampler_dtype: _Dtype | None = _more(
        None, "the precision of the sampler ranks; by default dtype", needs="sampler_ranks"
    )
    ddp_timeout: int = _more(
        1800, "seconds that a rank waits for the others", _FROM_1, free=True, most=_BILLION
    )
