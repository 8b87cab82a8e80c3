"""--sft_file: rows of any shape that we read, as examples whose loss mask covers the assistant's tokens."""

import math
import random
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

from plaingrpo import Json, UserError
from plaingrpo.chat.cells import fold, unpacked
from plaingrpo.chat.chat import Chat
from plaingrpo.chat.images import Picture
from plaingrpo.chat.messages import Message, Messages, in_parts, place_images
from plaingrpo.config import Config
from plaingrpo.config.options import as_list
from plaingrpo.console import count, excerpt, say
from plaingrpo.data.columns import ANSWERS, CHATS, REPLIES, lookup, template_fields
from plaingrpo.data.data import Problem, fingerprint_of
from plaingrpo.data.held_out import HeldOut, say_left_out
from plaingrpo.data.loader import SHOWN, Loader, check_ids
from plaingrpo.data.migration import THIRD_READING
from plaingrpo.data.replies import Conversation, Piece, plain_reply
from plaingrpo.data.row_reader import Contents, RowReader, holds_chat, is_chat
from plaingrpo.data.rows import Row
from plaingrpo.data.table import Table, read_table
from plaingrpo.data.unread import check_unread

_PASSES = 3
_WEIGHT_KEYS = ("weight", "loss", "loss_mask", "loss_weight", "train", "training", "trainable")
_VERDICTS = ("label", "correct", "is_correct", "accepted", "verified", "reward", "score")  # as columns
_YES = {"1", "1.0", "true"}
_NO = {"0", "0.0", "false"}
_REJECTED = {*_NO, "-1", "-1.0", "no", "bad", "incorrect", "rejected"}
_ACCEPTED = {*_YES, "yes", "good", "correct", "accepted", "chosen"}
_NO_REPLY = (
    "it has no reply to learn from. Give one as a last assistant turn, or in a column named completion, "
    "output, response, solution or answer."
)


class _Example(NamedTuple):
    ids: Sequence[int]
    mask: bytes
    pictures: Sequence[Picture]


class _Demonstration(NamedTuple):
    problem: Problem  # the row, with the prompt of its last reply
    examples: list[_Example]  # several if the template rewrites earlier turns


@dataclass(repr=False)
class Demonstrations:
    """The examples of each step, as `collate` takes them. Pictures are read only when their step comes."""

    _chat: Chat
    _all: list[_Demonstration]
    origins: list[str]  # lasting names of the files
    steps: int
    size: int  # rows in a step
    seed: int
    digest: str

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[Json]]:
        rng = random.Random(self.seed)
        waiting: list[_Demonstration] = []
        for _ in range(self.steps):
            waiting = waiting or rng.sample(self._all, len(self._all))
            batch = []
            for demonstration in waiting[: self.size]:
                for ids, mask, pictures in demonstration.examples:
                    batch.append({"input_ids": ids, "completion_mask": mask} | self._chat.pixels(pictures))
            del waiting[: self.size]
            yield batch

    @property
    def has_chats(self) -> bool:
        return any(isinstance(demonstration.problem.prompt, list) for demonstration in self._all)

    def fingerprint(self) -> str:
        return self.digest


def read_demonstrations(loader: Loader, held_out: HeldOut) -> Demonstrations:
    cfg = loader.cfg
    tables = [read_table(name, loader.start, cfg) for name in as_list(cfg.sft_file)]
    found = [demonstration for table in tables for demonstration in _read(loader, table)]
    kept = [demonstration for demonstration in found if demonstration.problem not in held_out]
    say_left_out("the demonstrations", len(found), len(kept))
    steps = _PASSES * math.ceil(len(kept) / cfg.sft_batch_size) if cfg.sft_steps is None else cfg.sft_steps
    origins = [origin for table in tables for origin in table.origins]
    digest = fingerprint_of(demonstration.problem for demonstration in kept)
    if loader.reading < THIRD_READING and len(kept) == len(found):
        digest = loader.stored.get("sft_data", "")  # such a run saved only once its warm-up was over
    return Demonstrations(loader.chat, kept, origins, steps, cfg.sft_batch_size, cfg.seed, digest)


def _column_options(cfg: Config, first: Row, has_other_data: bool) -> Config:
    """Beside other data, the column flags describe that data, and count here only where they fit."""

    def has(*paths: str | None) -> bool:
        return all(lookup(first, path) is not None for path in paths)

    prompt = cfg.prompt_column
    template = cfg.prompt_template
    answer = cfg.answer_column
    if has_other_data:
        prompt = prompt if has(prompt) else None
        template = template if has(*template_fields(template)) else None
        answer = answer if has(answer) and not any(has(name) for name in REPLIES) else None
    if not (prompt or template or answer):  # a whole chat goes before a bare question
        prompt = next((name for name in CHATS if has(f"{name}.1")), None)
    return replace(cfg, prompt_column=prompt, prompt_template=template, answer_column=answer)


def _read(loader: Loader, table: Table) -> list[_Demonstration]:
    chat = loader.chat
    cfg = _column_options(loader.cfg, table.rows[0] if table.rows else {}, has_other_data=bool(loader.loaded))
    reader = loader.reader(table, "sft", cfg, REPLIES + ANSWERS)
    _refuse_rejected(reader)
    found = []
    for n, row in enumerate(table.rows):
        with table.at(n):
            contents, pictures, text = loader.prompted(reader, n)
            ids = array("i", chat.add_bos(chat.tokenize(text)))
            check_ids(ids, 0, chat)  # first, since the time below grows as the square of the turns
            sequences = _sequences(reader, contents, _replies(reader, contents, row), loader)
            examples = [_tokenised(chat, pieces, pictures) for pieces in sequences]
        if examples:
            problem = Problem(ids, contents.prompt, pictures, asked=contents.asked, row=row, number=n + 1)
            found.append(_Demonstration(problem, examples))
    if not found:
        raise UserError(f"{table.name} has no reply to learn from: each one has the weight 0")

    columns = reader.columns
    origin = columns.prompt if columns.prompt in CHATS else columns.answer or columns.prompt
    first = found[0].examples[0]
    say(f"{table.name}: {count(len(found), 'demonstration')}; replies from {origin}. The first trains on:")
    say("  " + excerpt(chat.decode(list(compress(first.ids, first.mask)), special=True), SHOWN))
    check_unread(reader, [demonstration.problem for demonstration in found])
    return found


def _refuse_rejected(reader: RowReader) -> None:
    """A column of weights or of verdicts may say that a row is no example to follow. It may also be mere
    metadata, such as the class of a text, so such a row can be neither trained nor left out."""
    table = reader.table
    for name in table.columns:
        if fold(name) not in (*_WEIGHT_KEYS, *_VERDICTS) or fold(name) == fold(reader.columns.answer or ""):
            continue
        words = {n: _word(row[name]) for n, row in enumerate(table.rows) if row.get(name) not in (None, "")}
        if fold(name) != "weight" and not set(words.values()) <= _ACCEPTED | _REJECTED:
            continue
        for n, word in words.items():
            if word not in _ACCEPTED:
                with table.at(n):
                    raise UserError(
                        f"its {name} is {excerpt(word)}, but every demonstration is trained alike. Remove "
                        "the rejected rows, or rename the column if it means something else."
                    )


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _replies(reader: RowReader, contents: Contents, row: Row) -> Messages:
    """The messages that follow the prompt."""
    reply = contents.answer
    if holds_chat(reply) and holds_chat(lookup(row, reader.columns.prompt)):  # or else it is a reply in JSON
        reply = unpacked(reply)
    if contents.last_reply:
        replies = [contents.last_reply]
    elif is_chat(reply):
        replies = reader.messages(reply, contents.template)
    elif isinstance(reply, (list, dict)):
        raise UserError(
            f"its {reader.columns.answer} is a list or an object. Give the one reply to learn as text, or "
            'as a list of messages, each of which needs a "role".'
        )
    elif reply is None or not str(reply).strip():
        replies = []
    else:
        replies = [{"role": "assistant", "content": str(reply)}]
    replies, images = place_images(replies, [])
    if images:
        raise UserError("its reply holds an image, and only a prompt can")
    return replies


def _sequences(
    reader: RowReader, contents: Contents, replies: Messages, loader: Loader
) -> Iterator[list[Piece]]:
    """The texts to train on. There are none if every reply has the weight 0."""
    prompt = contents.prompt
    if isinstance(prompt, str):
        if not replies:
            raise UserError(_NO_REPLY)
        if len(replies) > 1:
            raise UserError("its reply has several turns, so its prompt must be a list of messages too")
        if _weight(replies[0]) is not False:
            end = _end_of_text(loader.chat)
            yield [Piece(prompt, False), Piece(plain_reply(prompt, replies[0]).removesuffix(end) + end, True)]
        return

    if isinstance(prompt[0]["content"], list):  # a template for images reads only parts
        replies = [in_parts(reply) for reply in replies]
    messages = prompt + replies
    start = len(prompt) if reader.columns.prompt == "prompt" else 1  # as in TRL, a `prompt` is not trained
    if not any(message["role"] == "assistant" for message in messages[start:]):
        raise UserError(_NO_REPLY)
    trained = []
    for n, message in enumerate(messages):
        weight = _weight(message)
        is_reply = n > 0 and message["role"] == "assistant"
        if weight and not is_reply:
            raise UserError(
                f"message {n + 1} has the weight 1, but only the assistant's replies can be trained"
            )
        if is_reply and (weight or (weight is None and n >= start)):
            trained.append(n)
    if trained:
        loader.omissions.check(contents.template, messages[: trained[-1]])
        is_prefill = prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
        is_prefilled = is_prefill and trained[0] == start == len(prompt)
        yield from Conversation(contents.template, messages, trained, is_prefilled).sequences()


def _weight(message: Message) -> bool | None:
    """Whether the message asks to be trained, or None if it does not say."""
    words = {_word(message[key]) for key in _WEIGHT_KEYS if key in message}
    if not words <= _YES | _NO:
        raise UserError(
            f"a turn's weight must be 1 to train it or 0 to skip it, not {excerpt(', '.join(words))}"
        )
    return words <= _YES if words else None


def _end_of_text(chat: Chat) -> str:
    end = chat.tokenizer.named.get("eos_token") or chat.decode(sorted(chat.stop_ids)[:1], special=True)
    if not end:
        raise UserError(f"{chat.source.name} has no end-of-text token, so no reply could teach it to stop")
    return end


def _tokenised(chat: Chat, pieces: Iterable[Piece], pictures: Sequence[Picture]) -> _Example:
    ids: list[int] = []
    mask = bytearray()
    pictures_shown = 0
    before = ""
    for text, is_trained in pieces:
        text.encode()  # fails on half of a surrogate pair, and the table names the row
        marks = text.count("<image>")
        text = chat.show_pictures(text, pictures[pictures_shown : pictures_shown + marks])
        pictures_shown += marks
        more = _ids_behind(chat, before, text)
        ids += more
        mask += bytes([is_trained]) * len(more)
        before = text or before

    ids = chat.add_bos(ids)
    check_ids(ids, 0, chat)
    mask_with_bos = (b"\0" + mask)[-len(ids) :]
    return _Example(array("i", ids), bytes(mask_with_bos), pictures[:pictures_shown])


def _ids_behind(chat: Chat, before: str, text: str) -> list[int]:
    """The ids that `text` has behind `before`, unless a token would straddle the seam: a prompt must end
    where sampling would begin."""
    ids_before = chat.tokenize(before)
    together = chat.tokenize(before + text)
    if together[: len(ids_before)] == ids_before:
        return together[len(ids_before) :]
    return chat.tokenize(text)
