"""Turns files and users' functions into ids and scores: columns, prompts, replay, rewards, built-in tasks."""

from plaingrpo.data._built_in import warm_up_of as warm_up_of
from plaingrpo.data._data import Data as Data
from plaingrpo.data._data import Problem as Problem
from plaingrpo.data._demonstrations import Demonstrations as Demonstrations
from plaingrpo.data._files import read_rows as read_rows
from plaingrpo.data._functions import Finder as Finder
from plaingrpo.data._functions import name_of as name_of
from plaingrpo.data._open_tasks import open_tasks
from plaingrpo.data._reward_arguments import inputs_of as inputs_of
from plaingrpo.data._task import Task
from plaingrpo.data._tools import Toolbox as Toolbox

__all__ = ["Task", "open_tasks"]
