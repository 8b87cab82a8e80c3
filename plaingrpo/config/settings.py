"""Which options and inputs differ between runs."""

from pathlib import Path
from typing import Any

from plaingrpo import Values
from plaingrpo.config.fields import RUN_FOLDER, Fields
from plaingrpo.config.layers import NOT_OPTIONS
from plaingrpo.config.options import declared, defaults
from plaingrpo.run_folder import scripts

# Options, and their entries among a run's `inputs`.
_DIGESTS = {"model": "model", "train_file": "train_data", "eval_file": "eval_data", "sft_file": "sft_data"}
_FUNCTIONS = {"reward": "rewards", "env": "env", "tools": "tools"}  # also those that were passed in Python
_CODE = "the code of the functions"
# A replay reads no data, and calls no function.
NOT_IN_A_REPLAY = ("--train_file", "the content of --train_file", "--reward", "--env", "--tools", _CODE)
_DIGEST_SHOWN = 12  # characters


def settings_of(config: Values, folder: Path | None) -> Values:
    """All in a config.json that could change a run's numbers. Another trainer's run has no `folder`."""
    options = dict(config)
    digests = {}
    if folder:
        inputs = config["inputs"]
        options = defaults(Fields) | options  # an option that is newer than the run had its default there
        options |= dict.fromkeys(config.get("derived", ()))  # nobody chose these
        options |= {name: inputs.get(entry) for name, entry in _FUNCTIONS.items()}
        if "data_before_the_split" in inputs:  # the digests of its parts follow the seed
            inputs = inputs | {
                "train_data": inputs["data_before_the_split"],
                "eval_data": None,
                "sft_data": None,
            }
        digests = {f"the content of --{name}": inputs.get(entry) for name, entry in _DIGESTS.items()}
        digests["the training script"] = scripts.program_digest(folder)

    idle = [name for name, option in declared(Fields).items() if option.topic == RUN_FOLDER]
    settings = {f"--{name}": value for name, value in options.items() if name not in (*idle, *NOT_OPTIONS)}
    settings |= {name: digest[:_DIGEST_SHOWN] for name, digest in digests.items() if digest}
    if folder and "code" in inputs:
        versions = [*inputs.get("earlier_functions", []), inputs]
        settings[_CODE] = sorted(x[:_DIGEST_SHOWN] for version in versions for x in version["code"].values())
    return settings


def differing_settings(*runs: Values) -> dict[str, list[Any]]:
    """Each setting that all the runs name, with its values, unless they agree. Where a file lies is none."""
    shared = {name: [run[name] for run in runs] for name in runs[0] if all(name in run for run in runs)}
    differing = {name: values for name, values in shared.items() if any(x != values[0] for x in values)}
    for option in _DIGESTS:
        path = f"--{option}"
        content = f"the content of --{option}"
        if path in differing and content in differing:
            del differing[content]  # the paths say it better
        elif content in shared:
            differing.pop(path, None)
    return differing
