"""A model folder like final/, from any checkpoint: `plaingrpo export RUN/checkpoint-N FOLDER`."""

from pathlib import Path

from plaingrpo import UserError
from plaingrpo.checkpoints.model_folders import load_checkpoint
from plaingrpo.command.exit import exit_status
from plaingrpo.command.parser import Parser
from plaingrpo.console import say
from plaingrpo.models.saving import save
from plaingrpo.run_folder.disk import atomically


def _command() -> None:
    parser = Parser(prog="plaingrpo export", description="Write a checkpoint as a model folder.")
    parser.add_argument("checkpoint", help="a checkpoint, or a run folder for its newest one")
    parser.add_argument("folder", help="a new folder")
    flags = parser.flags()
    folder = Path(flags["folder"]).expanduser().absolute()
    if folder.exists():
        raise UserError(f"{folder} exists already: name a new folder")
    model, chat = load_checkpoint(flags["checkpoint"], "cpu")
    with atomically(folder) as draft:
        save(model, chat, draft)
    say(f"The model is in {folder}.")


if __name__ == "__main__":
    with exit_status():
        _command()
