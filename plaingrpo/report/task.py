"""What a run was asked to learn, in words."""

from pathlib import Path
from typing import Any

from plaingrpo.config.options import as_list

_BUILT_IN = {
    "sort": "to sort four digits: after 3141= the right answer is 1134",
    "addition": "to add two numbers of two digits, and to reply with the sum alone",
    "gsm8k": "to solve GSM8K's word problems in school arithmetic",
    "shapes": "to name the colour and the shape in a small picture",
    "guess": "to find a secret from 1 to 7, hearing 'higher' or 'lower' after each wrong guess",
}


def task_in_words(config: dict[str, Any]) -> str:
    inputs = config["inputs"]
    sentences = [f"The task is {_task(config)}."]
    if inputs.get("rewards") and not config.get("replay"):
        sentences.append(f"Answers are scored by {', '.join(inputs['rewards'])}.")
    if inputs.get("env"):
        sentences.append(f"The environment {inputs['env']} replies to them.")
    if inputs.get("tools"):
        sentences.append(f"The model may call {', '.join(inputs['tools'])}.")
    if config.get("sft_file"):
        sentences.append(f"First it imitates the demonstrations in {_names(config['sft_file'])}.")
    return " ".join(sentences)


def _task(config: dict[str, Any]) -> str:
    if config.get("replay"):
        return f"to learn from the groups that are recorded in {_names(config['replay'])}"
    if "train_dataset" not in config["inputs"]["arguments"]:
        files = config.get("train_file")
        is_recipes_data = not files or (config.get("task") == "gsm8k" and "/gsm8k" in str(files))
        if config.get("task") in _BUILT_IN and is_recipes_data:
            return _BUILT_IN[config["task"]]
        files = files or config.get("eval_file") or config.get("sft_file")
        if files:
            return f"to answer the prompts in {_names(files)}"
    return "to answer the prompts that were passed from Python"


def _names(files: str | list[str]) -> str:
    return ", ".join(Path(file).name for file in as_list(files))
