"""What two runs were started with, where that differs."""

from typing import Any

from plaingrpo.config import settings as of_configs
from plaingrpo.diff.run import Run

_NOT_IN_A_REPLAY = (
    "--train_file",
    "the content of --train_file",
    "--reward",
    "--env",
    "--tools",
    "the code of the functions",
)


def differing_settings(first: Run, second: Run) -> dict[str, list[Any]]:
    return of_configs.differing_settings(_settings(first), _settings(second))


def _settings(run: Run) -> dict[str, Any]:
    settings = of_configs.settings_of(run.config, run.folder if run.is_ours else None)
    if run.is_ours:  # these only change the rounding, but a diff may see that
        settings["--device"] = run.config.get("device")
        settings["ranks"] = run.config.get("ranks", 1)
        settings |= {f"the version of {name}": x for name, x in run.config.get("versions", {}).items()}
    if run.config.get("replay"):  # it reads no data, and calls no function
        for name in _NOT_IN_A_REPLAY:
            settings.pop(name, None)
    return settings
