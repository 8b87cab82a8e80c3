"""Turns files into rows and prompts. It also reads replays and demonstrations."""

from typing import TYPE_CHECKING

from plaingrpo import on_first_use

if TYPE_CHECKING:
    from plaingrpo.tasks.opening import open_tasks
    from plaingrpo.tasks.task import Task
else:
    __getattr__ = on_first_use({"Task": "tasks.task", "open_tasks": "tasks.opening"})

__all__ = ["Task", "open_tasks"]
