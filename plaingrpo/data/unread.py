"""Columns that nothing reads. Metadata is only listed; half of a question is refused."""

import re
from collections.abc import Iterable

from plaingrpo import UserError
from plaingrpo.chat.cells import fold, unpacked
from plaingrpo.console import excerpt, say
from plaingrpo.data.columns import lookup, names_in, template_fields
from plaingrpo.data.data import Problem
from plaingrpo.data.row_reader import RowReader
from plaingrpo.data.rows import leaves

_PART_OF_A_QUESTION = re.compile(
    r"(context|passage|paragraph|article|story|document|table|choice|option|ending)s?|ctx|body|background"
    r"|premise|input|instruction|question|(choice|option)_?[a-z\d]|(op|answer_)?[ab]"
)


def check_unread(reader: RowReader, problems: list[Problem], taken_by_rewards: Iterable[str] = ()) -> None:
    table = reader.table
    template = reader.cfg.prompt_template
    paths = [*vars(reader.columns).values(), *template_fields(template), *taken_by_rewards]
    read = names_in(paths)
    unread = [name for name in table.columns if fold(name) not in read]
    parent = (reader.columns.prompt or "").rpartition(".")[0]
    record = unpacked(lookup(table.rows[0], parent))
    if isinstance(record, dict):  # beside question.stem there may be question.choices
        unread += [f"{parent}.{key}" for key in record if fold(f"{parent}.{key}") not in read]
    if not unread:
        return
    say(f"No prompt or reward names these columns of {table.name}: {excerpt(', '.join(unread), 400)}.")
    if template:  # the user has said what the prompt shows
        return

    for name in unread:
        if _PART_OF_A_QUESTION.fullmatch(fold(name).rpartition(".")[2]) or _decides_answers(name, problems):
            for problem in problems:
                with table.at(problem.number - 1):
                    _refuse_unseen(problem, name, reader.columns.prompt)


def _decides_answers(name: str, problems: list[Problem]) -> bool:
    """Whether few prompts have many answers, which this column of prose tells apart."""
    if " " not in str(lookup(problems[0].row, name)):
        return False
    answers = {(problem.key(), repr(problem.answer)) for problem in problems}
    enough = 2 * len(dict(answers))  # for each prompt
    return len(answers) >= enough and len({repr(lookup(problem.row, name)) for problem in problems}) > 1


def _refuse_unseen(problem: Problem, name: str, prompt_column: str | None) -> None:
    values = leaves(unpacked(lookup(problem.row, name)))
    longest = max((str(value) for value in values if value is not None), key=len, default="")
    prompt = "".join(map(str, leaves(problem.prompt)))
    if "".join(longest.split()) not in "".join(prompt.split()):
        question = f"{{{prompt_column}}}"
        raise UserError(
            f"{name} looks like a part of the question, but the model would never see it. Show it with "
            f"--prompt_template '{{{name}}} {question}', or for a list of options '{question} "
            f"{{{name}:lettered}}'; in a chat, put it into a message. To ask without it, remove the "
            f"column or give --prompt_template '{question}'."
        )
