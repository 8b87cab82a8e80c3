"""How --explain looks: headings and tables that fit a terminal of 80 columns."""

import textwrap
from collections.abc import Sequence

from plaingrpo import Tensors
from plaingrpo.chat.chat import Chat
from plaingrpo.collate import Batch
from plaingrpo.console import excerpt, say

_WIDTH = 79
_INDENT = "   "

_TOKEN_WIDTH = 12
_TOKENS = 6  # shown of each completion


def stage(title: str, function: str, text: str) -> None:
    say(f"\n{title}  [{function}]")
    paragraph(text)


def paragraph(text: str) -> None:
    say(textwrap.fill(text, _WIDTH, initial_indent=_INDENT, subsequent_indent=_INDENT))


def text_of(chat: Chat, ids: Sequence[int]) -> str:
    return chat.decode(ids, special=True) or " ".join(f"[{token}]" for token in ids)


def spans(indices: list[int]) -> str:
    """[0, 1, 2, 5] as 0-2,5."""
    firsts = [n for n in indices if n - 1 not in indices]
    lasts = [n for n in indices if n + 1 not in indices]
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True)) or "none"


def table(
    header: Sequence[str], lines: Sequence[Sequence[object]], text_width: int, number_width: int = 12
) -> None:
    """The first column is a running number, the second text, and the rest numbers."""
    for first, text, *numbers in [header, *lines]:
        cells = "".join(" " + _cell(number).rjust(number_width - 1) for number in numbers)
        say(f"{_INDENT}{first!s:>3} {excerpt(str(text), text_width):{text_width}}{cells}")


def token_table(chat: Chat, batch: Batch, completions: list[int], shown: Tensors) -> None:
    """A line for each of the first trained tokens of these completions. `shown` are the columns, [N, T]."""
    blank = [""] * len(shown)
    lines: list[list[object]] = []
    for n in completions:
        trained = batch.loss_mask[n].nonzero()[:, 0].tolist()
        for t in trained[:_TOKENS]:
            number = n if t == trained[0] else ""
            token = text_of(chat, [batch.completion_ids[n][t]])
            lines.append([number, token, *(column[n, t].item() for column in shown.values())])
        if not trained:
            lines.append([n, "masked", *blank])
        elif len(trained) > _TOKENS:
            lines.append(["", f"+{len(trained) - _TOKENS} more", *blank])
    table(["i", "token", *shown], lines, _TOKEN_WIDTH)


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:z.4g}" if isinstance(value, float) else str(value)  # z writes -0 as 0
