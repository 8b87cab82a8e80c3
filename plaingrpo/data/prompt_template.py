"""--prompt_template: builds a prompt from a row's columns, and lays lists out as lettered options."""

import re
from string import ascii_uppercase
from typing import Any

from plaingrpo import UserError
from plaingrpo.chat.cells import unpacked
from plaingrpo.console import excerpt
from plaingrpo.data.columns import FIELD, lookup
from plaingrpo.data.rows import Row

_INDEX = re.compile(r"\d\d?(\.0)?")


class PromptTemplate:
    def __init__(self, text: str, rows: list[Row], answer_column: str | None) -> None:
        self._text = text
        # One row cannot tell whether the answer 1 is an option's index or its text. The whole column can.
        answers = (lookup(row, answer_column) for row in rows)
        self._has_indices = ":lettered}" in text and all(_INDEX.fullmatch(str(answer)) for answer in answers)

    def fill(self, row: Row, answer: Any) -> tuple[str, Any]:
        """The prompt and the answer. Beside lettered options, the answer becomes its letter."""
        prompt = ""
        end = 0
        for field in FIELD.finditer(self._text):
            prompt += self._text[end : field.start()]
            end = field.end()
            if not field["name"]:  # a doubled brace
                prompt += field[0][0]
            elif not field["lettered"]:
                prompt += f"{field['space']}{_value(row, field)}"
            else:
                options = _options(row, field)
                answer = self._letter(answer, options)
                if field.start() and self._text[field.start() - 1] != "\n":
                    prompt += "\n"
                prompt += "\n".join(f"{letter}. {text}" for letter, text in options.items())
        return prompt + self._text[end:], answer

    def _letter(self, answer: Any, options: dict[str, str]) -> Any:
        if answer in (None, "") or str(answer).strip("() ") in options:
            return answer
        if self._has_indices and float(answer) < len(options):
            return ascii_uppercase[int(float(answer))]
        letters = [letter for letter, text in options.items() if text.strip() == str(answer).strip()]
        if self._has_indices or len(letters) != 1:
            raise UserError(
                f"the answer {excerpt(repr(answer))} picks no single one of the options. Give all answers as "
                "letters, as indices from 0, or as the options' text. For numbers, use letters."
            )
        return letters[0]


def _value(row: Row, field: re.Match[str]) -> Any:
    value = lookup(row, field["name"])
    if field["lettered"]:
        value = unpacked(value)
    if value is None:
        raise UserError(f"--prompt_template needs {field[0].strip()}, which this row lacks. A brace is {{{{.")
    if isinstance(value, list) and any(isinstance(member, dict) for member in value):
        raise UserError(f"{field[0].strip()} is a list of records, which a prompt cannot show. Make it text.")
    return value


def _options(row: Row, field: re.Match[str]) -> dict[str, str]:
    options = _value(row, field)
    if not isinstance(options, list) or not 0 < len(options) <= len(ascii_uppercase):
        raise UserError(f"{field[0].strip()} needs a list of 1 to 26 options, not {excerpt(repr(options))}")
    return {letter: str(option) for letter, option in zip(ascii_uppercase, options, strict=False)}
