"""What becomes of each option that TRL has and we lack: one table, which translates, accepts or refuses."""

from typing import Any, NamedTuple

from plaingrpo import Values
from plaingrpo.config import trl_rules as rules
from plaingrpo.config.fields import Fields
from plaingrpo.config.options import Option
from plaingrpo.config.reading import parse_json
from plaingrpo.config.trl_rules import Rule, accept, only, renamed
from plaingrpo.console import excerpt, warn

# Names, their rule, and what to say when they are refused. A value of None is always accepted.
_ROWS: list[tuple[str, Rule, str]] = [
    # ---- translated
    ("model_name_or_path", renamed("model"), "use --model"),
    ("model_init_kwargs", rules.model_init_kwargs, "of these, we have --dtype and --model_revision"),
    ("dtype torch_dtype", rules.dtype, "use --dtype"),
    ("bf16", rules.switch(on={"dtype": "bfloat16"}, off={"dtype": "float32"}), "use --dtype bfloat16"),
    ("use_cpu", rules.switch(on={"device": "cpu"}, off={}), "use --device cpu"),
    ("gradient_checkpointing", renamed("activation_checkpointing"), "use --activation_checkpointing"),
    ("warmup_ratio", rules.warmup_ratio, "a --warmup_steps below 1 is a share of the run"),
    ("use_peft", rules.use_peft, "use --lora_r"),
    ("logging_strategy", rules.strategy("logging"), "use --logging_steps or --logging_each_epoch"),
    ("eval_strategy", rules.strategy("eval"), "use --eval_steps or --eval_each_epoch"),
    ("save_strategy", rules.strategy("save"), "use --save_steps or --save_each_epoch"),
    (
        "resume_from_checkpoint",
        rules.resume_from_checkpoint,
        "--resume continues the newest checkpoint in --output_dir",
    ),
    (
        "dataset_name dataset_config dataset_train_split dataset_test_split",
        rules.dataset,
        "it needs --dataset_name on the command line, or use --train_file 'hf://datasets/NAME#CONFIG/SPLIT'",
    ),
    ("dataset_prompt_column", rules.dataset_prompt_column, "use --prompt_column"),
    ("fsdp", rules.fsdp, "give true, false or words such as full_shard, and leave out offload"),
    (
        "fsdp_config",
        rules.fsdp_config,
        "give a mapping or its file, with no offloading to the CPU and no XLA",
    ),
    ("reward_funcs", rules.reward_funcs, "use --reward, with built-in names or file.py:function"),
    ("report_to", rules.report_to, ""),
    ("project", only("huggingface"), "set WANDB_PROJECT"),
    (
        "max_tool_calling_iterations",
        rules.max_tool_calling_iterations,
        "use --max_turns, which also counts the last reply",
    ),
    (
        "vllm_importance_sampling_cap",
        renamed("vllm_importance_sampling_clip_max"),
        "use --vllm_importance_sampling_clip_max",
    ),
    # ---- accepted whatever the value, since they change no number here
    (
        "log_completions num_completions_to_print log_unique_prompts log_multimodal",
        accept,
        "rollouts.jsonl and report.html always hold the completions",
    ),
    (
        "log_level log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_dir "
        "include_num_input_tokens_seen skip_memory_metrics include_for_metrics prediction_loss_only "
        "eval_on_start eval_do_concat_batches eval_use_gather_object eval_accumulation_steps do_train "
        "do_eval save_only_model save_on_each_node enable_jit_checkpoint overwrite_output_dir "
        "restore_callback_states_from_checkpoint",
        accept,
        "every run logs, evaluates and saves in one way",
    ),
    (
        "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_in_order "
        "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_drop_last label_names "
        "remove_unused_columns length_column_name",
        accept,
        "the data is read once, before training",
    ),
    (
        "attn_implementation trust_remote_code use_cache cache_implementation pad_to_multiple_of "
        "activation_checkpointing_kwargs gradient_checkpointing_kwargs torch_compile torch_compile_backend "
        "torch_compile_mode use_liger_kernel liger_kernel_config torch_empty_cache_steps "
        "disable_dropout cast_lm_head_to_fp32 use_transformers_paged use_transformers_continuous_batching "
        "transformers_continuous_batching_config router_aux_loss_coef",
        accept,
        "there is one implementation of the model",
    ),
    (
        "local_rank ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
        "ddp_static_graph ignore_bias_buffers ds3_gather_for_generation",
        accept,
        "start several ranks with torchrun, and nothing else is needed",
    ),
    (
        "data_seed train_sampling_strategy label_smoothing_factor average_tokens_across_devices do_predict "
        "fp16_full_eval bf16_full_eval",
        accept,
        "TRL's GRPO does not use it either",
    ),
    # ---- read only under a switch that is itself refused
    (
        "vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host "
        "vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization "
        "vllm_max_model_length vllm_tensor_parallel_size vllm_structured_outputs_regex",
        accept,
        "there is no vLLM",
    ),
    (
        "hub_model_id hub_token hub_private_repo hub_strategy hub_always_push hub_revision "
        "trackio_space_id trackio_bucket_id trackio_static_space_id",
        accept,
        "nothing is uploaded",
    ),
    ("bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage", accept, "nothing is quantised"),
    ("vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg", accept, "there is no vespo loss"),
    ("entropy_target entropy_coef_min entropy_coef_max entropy_coef_delta", accept, "use --entropy_coef"),
    # ---- accepted only if they ask for what we do
    ("use_vllm", only(False), "our own sampler is the only one; --sampler_ranks gives it processes"),
    ("fp16", only(False), "use --dtype bfloat16"),
    ("load_in_4bit load_in_8bit", only(False), "nothing is quantised; --lora_r saves most of the memory"),
    ("optim", only("adamw_torch", "adamw_torch_fused"), "the optimizer is always PyTorch's AdamW"),
    ("optim_args optim_target_modules", only(""), "AdamW takes --adam_beta1, --adam_beta2, --adam_epsilon"),
    ("lora_dropout", only(0), "dropout would make the ratio differ from 1, so set it to 0"),
    ("use_rslora", only(False), "multiply --lora_alpha by the square root of r"),
    ("use_dora", only(False), "the adapter is plain LoRA"),
    ("lora_modules_to_save lora_target_parameters", only([]), "LoRA trains only --lora_target_modules"),
    ("lora_task_type", only("CAUSAL_LM"), "the model is always a causal one"),
    ("push_to_hub log_completions_hub_repo", only(False), "upload final/ yourself, with `hf upload`"),
    ("deepspeed parallelism_config", only("", False, []), "the only sharding is --fsdp"),
    ("accelerator_config", only({}), "start several ranks with torchrun"),
    ("auto_find_batch_size", only(False), "set --per_device_train_batch_size"),
    ("neftune_noise_alpha", only(0), "it is for supervised training"),
    ("ignore_data_skip", only(False), "a resumed run goes on where it stopped"),
    ("dataset_streaming", only(False), "the data is read whole; name fewer shards with --train_file"),
    ("datasets", only([]), "give several --train_file"),
    ("eval_delay", only(0), "use --eval_steps"),
    ("debug", only("", []), "--explain shows a step"),
    ("reward_model_name_or_path", only(""), "call the model inside a --reward function"),
    ("generation_kwargs", only({}), "we have --temperature, --top_k, --top_p, --min_p and --stop_strings"),
    ("repetition_penalty", only(1), "it makes samples off-policy; penalise repeats in a --reward"),
    ("top_entropy_quantile", only(1), "it is a short edit to a copy of grpo.py: see docs/library.md"),
    ("use_adaptive_entropy", only(False), "--entropy_coef is constant"),
    ("off_policy_mask_threshold", only(), "the nearest is --vllm_importance_sampling_correction"),
]
_ALSO_OURS = ("dtype", "report_to", "fsdp")  # we have these, but TRL spells some of their values otherwise
_NAMES = (  # of things, so that even 1.10 is text
    "model_name_or_path dataset_name dataset_config dataset_train_split dataset_test_split "
    "dataset_prompt_column"
).split()
_CONSTANTS = {"true": True, "false": False, "none": None}
# TRL reads these only while their switch is on. Each of the switches is off by default.
_SWITCHED = {
    "use_vllm": "vllm_importance_sampling_correction vllm_importance_sampling_mode "
    "vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_cap",
    "use_peft": "lora_r lora_alpha lora_target_modules lora_target_parameters lora_modules_to_save "
    "lora_dropout lora_task_type use_rslora use_dora",
    "eval_strategy": "eval_steps eval_delay dataset_test_split",
    "compute_metrics": "batch_eval_metrics",
}
_ONLY_OURS = ("task", "model", "like")  # a recipe with one of these was not written for TRL


class _Entry(NamedTuple):
    rule: Rule
    reason: str


TABLE = {name: _Entry(rule, reason) for names, rule, reason in _ROWS for name in names.split()}


def from_text(name: str, value: Any) -> Any:
    """What a word means as the value of one of TRL's options, whose types we do not keep."""
    if not isinstance(value, str):
        return value
    if value.lower() in _CONSTANTS:
        return _CONSTANTS[value.lower()]
    if name in _NAMES:
        return value
    try:
        return parse_json(value)
    except ValueError:
        return value


def is_trls(recipe: Values, declared: dict[str, Option]) -> bool:
    """Whether a recipe was written for TRL, as the names in it show."""
    theirs = [name for name in recipe if name.startswith("vllm_") or (name in TABLE and name not in declared)]
    return bool(theirs) and recipe.keys().isdisjoint(_ONLY_OURS)


def without_idle(layer: Values, given: Values, is_for_trl: bool) -> Values:
    """The layer without the options that TRL would not read. `given` is the recipe and the flags together.

    Outside TRL's recipes the options need no switch, so only a switch that is named can be off.
    """
    for switch, names in _SWITCHED.items():
        idle = [name for name in names.split() if layer.get(name)]
        if idle and given.get(switch) in (None, *rules.NO) and (is_for_trl or layer.get(switch) in rules.NO):
            warn(f"as in TRL, these do nothing without {switch}: {', '.join(idle)}")
            layer = {name: value for name, value in layer.items() if name not in idle}
    return layer


class Translated(NamedTuple):
    options: Values  # all under our names
    became: dict[str, Values]  # for each of TRL's that was accepted, the options that it stands for
    faults: list[str]


def translate(layer: Values, given: Values, declared: dict[str, Option]) -> Translated:
    """The options of one layer, a recipe or the flags. `given` is both together, which some rules look at.

    An option that a subclass of Config has `declared` is that subclass's own, and is left as it is.
    """
    options = {}
    became = {}
    faults = []
    for name, value in layer.items():
        if name not in TABLE or (name in declared and name not in _ALSO_OURS):
            options[name] = value
            continue
        ours = {} if value is None else TABLE[name].rule(value, given)
        if ours is None:
            faults.append(f"--{name} {excerpt(str(value), 60)} is not supported: {TABLE[name].reason}")
        elif ours == {name: value}:
            options[name] = value
        else:
            became[name] = ours

    for theirs, ours in became.items():
        for name, value in ours.items():
            # In TRL, bf16 is the dtype of the products, and torch_dtype that of the weights. Our bfloat16
            # has float32 weights, so float32 in one of the two does not contradict the other.
            if (name, value) == ("dtype", "float32") and name in options:
                continue
            turns_off = not value or value == rules.NEVER
            if not turns_off and options.get(name) not in (value, None, getattr(Fields, name)):
                faults.append(
                    f"--{theirs} stands for --{name} {excerpt(str(value))}, "
                    f"but that is {excerpt(str(options[name]))}: give only one"
                )
            options[name] = value
    return Translated(options, became, faults)
