"""Finds what a reply marks as its final answer: in tags, in a box, after hashes, or after a phrase."""

import re
from itertools import pairwise
from typing import NamedTuple

from plaingrpo.rewards.spelling import plain
from plaingrpo.rewards.units import CURRENCIES, SCALES, is_measure
from plaingrpo.rewards.values import NUMBER


class Marked(NamedTuple):
    answers: list[str]  # several are a hedge
    in_prose: bool  # other words may stand around each


class _Place(NamedTuple):
    start: int
    end: int
    answer: str


GAP = "\0"  # It stands for text that cannot be read: the rest of a cut-off reply, or a list of options.
DOUBT = r"\b(?:or|either|maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also)? be)\b"

_TAG = re.compile(r"(?s)<answer>((?:(?!<answer>).)*?)(?:</answer>|$)")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)\b\s*(\{)?")
_BRACE = re.compile(r"\\.|[{}]")  # \{ is matched too, so that it is passed over
_WORD_END = re.compile(r"[\s$]|$")
_LAST_LINE_A = r"(?<=\n)A:(?= ?[-$\d].*+\s*+\Z)"
_HASHES = re.compile(rf"(?:(?<!#)#{{3,}}|{_LAST_LINE_A})[ *]*(?!#)(.+)")  # GSM8K's two markers
_PHRASE = re.compile(
    r"(?i)\b(?:(?:answers?|option|choice)(?: (?:is|are|would be)\b:?| ?:)|I (?:choose|pick))\s*"
)
_PHRASES_READ = 20  # the last ones; each may reach to the end of the text
_SENTENCE_END = re.compile(
    r"\n|,? (?:because|since|which)\b"
    r"|(?<!\b[A-J])(?<!\.)[.?](?: |$)"  # but "C. an owl" goes on, and so does 0.33...
    r"|(?<!\b[A-Ja-z])(?<![)}])!(?: |$)"  # and n! is a factorial
)
_ALTERNATIVE = re.compile(  # right behind an answer: "... or maybe 8"
    r"(?i)[^\n.]{0,24}?(?:[.,] )?\b(?:or|maybe|perhaps|possibly)\b(?: maybe| perhaps)?[ ,]*([^\n]*)"
)
_JOINS_A_LIST = re.compile(r"\band\b|\\[a-z]+|\b[a-zA-Z](?:_\{?\w+\}?)? ?=")  # "x = 1 and x = 2"
_DENIED = re.compile(r"(?i)(?:\bnot|n't) (?:think|believe|sure|say|mean)(?: that)? the (?:\w+ )?$")
_DENIAL_LENGTH = 60  # characters, at most
_LETTERED_LINE = r"\(?[A-J][.):] .+"
_SHORT_ITEM = r"(?:[-*•]|\(?(?:\d+|[a-j])[.)])(?: [^\s=:]++){1,3}"  # A longer one is a step of the work.
_OPTION_TEXT = r"(?:[^\n.]|\.\d)"
_OPTIONS = re.compile(
    rf"(?m)(?:^ ?(?:{_LETTERED_LINE}|{_SHORT_ITEM}) ?$\n*+){{2,}}"  # one on each line
    rf"|(?<!\w)\(?[Aa][.):](?: {_OPTION_TEXT}{{1,40}}? \(?[B-Jb-j][.):])+ {_OPTION_TEXT}+"  # (A) 3 (B) 4
)
_ASSISTANT_BEGINS = re.compile(r"(?i)(?:assistant|model)\W*(?:<\|\w+\|>\s*)?$")
_HEADER_LENGTH = 60  # characters, at most, of what begins an assistant's turn


def thought_is_open(prompt: str) -> bool:
    """Whether a reply to this text begins inside <think>. A prompt that only speaks of the tag opens none."""
    before, tag, after = prompt.rpartition("<think>")
    if not tag or re.search(r"<[/|｜]", after):  # the thought, or its turn, has ended
        return False
    return not after.strip() or bool(_ASSISTANT_BEGINS.search(before[-_HEADER_LENGTH:]))


def conclusion(text: str) -> str:
    """What follows the reasoning. While the reasoning is unfinished, that is nothing."""
    text = text.rpartition("</think>")[2]
    return "" if "<think>" in text else text


def without_options(text: str) -> str:
    """Plain text with a gap for each list of options, since naming them all picks none."""
    return _OPTIONS.sub(f"{GAP}\n\n", text)


def offered(reply: str) -> Marked:
    """A reply's final answers. With no marker that is its whole conclusion, unless it was cut off."""
    text = conclusion(reply)
    found = marked(text, is_reply=True)
    unmarked = "" if text.endswith(GAP) else text
    return Marked(list(dict.fromkeys(found.answers)) or [unmarked], found.in_prose)


def marked(text: str, is_reply: bool = False) -> Marked:
    """The answers that a conclusion marks as final, by the strongest kind of marker that it has."""
    tags = [_Place(tag.start(), tag.end(), tag[1]) for tag in _TAG.finditer(text)]
    if tags:
        answers = []
        for content in _last(text, tags):
            answers += marked(content, is_reply).answers or [content]
        return Marked(answers, in_prose=True)

    lines = _hashed_lines(text)
    boxes = _boxes(text)
    if boxes:
        later = [line.answer for line in lines if line.start >= boxes[-1].end and _has_number(line.answer)]
        box = boxes[-1]
        whole = box.answer
        if is_reply:  # in a gold, the box holds just what its author asks for
            whole = _with_surroundings(text[: box.start], box.answer, text[box.end :])
        boxes[-1] = _Place(box.start, box.end, whole)
        has_grown = whole != box.answer  # more words may follow its unit
        return Marked(_last(text, boxes) + later, in_prose=has_grown)
    if lines and not _PHRASE.search(plain(text[lines[-1].start :])):
        return Marked(_last(text, lines), in_prose=True)

    text = without_options(plain(text))
    phrases = _phrases(text)
    return Marked(_last(text, phrases) if phrases else [], in_prose=True)


def _last(text: str, places: list[_Place]) -> list[str]:
    """The last of these answers, and those that are offered beside it."""
    answers = [places[-1].answer]
    for later, earlier in pairwise(reversed(places)):
        between = text[earlier.end : later.start]
        has_words = re.search(r"[^\W\d]", _JOINS_A_LIST.sub("", between))
        if has_words and not re.search(DOUBT, between, re.IGNORECASE):
            break  # the earlier one is a step on the way, or it was corrected
        answers.append(earlier.answer)
    alternative = _ALTERNATIVE.match(text[places[-1].end :].lstrip("$*) \\]"))
    if alternative:
        answers.append(_first_sentence(alternative[1]))
    return answers


def _boxes(text: str) -> list[_Place]:
    places = []
    box = _BOX.search(text)
    while box:
        places.append(_with_braces(text, box) if box[1] else _without_braces(text, box))
        box = _BOX.search(text, places[-1].end)
    return places


def _with_braces(text: str, box: re.Match[str]) -> _Place:
    """A box that is never closed is empty, and takes the rest of the text."""
    depth = 1
    for brace in _BRACE.finditer(text, box.end()):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return _Place(box.start(), brace.end(), text[box.end() : brace.start()])
    return _Place(box.start(), len(text), "")


def _without_braces(text: str, box: re.Match[str]) -> _Place:
    end = next(_WORD_END.finditer(text, box.end())).start()
    return _Place(box.start(), end, text[box.end() : end])


def _hashed_lines(text: str) -> list[_Place]:
    """Hashes mark a number, or the last line. "### 2. Add them" and "#### Step 1" are headings."""
    text_end = len(text.rstrip())
    places = []
    for line in _HASHES.finditer(text):
        is_heading = re.match(r"\d+[.):] +\w", line[1])
        if not is_heading and (_has_number(line[1]) or line.end() >= text_end):
            places.append(_Place(line.start(), line.end(), line[1]))
    return places


def _phrases(text: str) -> list[_Place]:
    """The rest of each sentence that says "the answer is", or the like."""
    places = []
    for phrase in list(_PHRASE.finditer(text))[-_PHRASES_READ:]:
        sentence = _first_sentence(text[phrase.end() :])
        is_denied = _DENIED.search(text[: phrase.start()][-_DENIAL_LENGTH:])  # "I don't think the answer is"
        places.append(_Place(phrase.start(), phrase.end() + len(sentence), "" if is_denied else sentence))
    return places


def _has_number(line: str) -> bool:
    """Whether it begins with one."""
    return bool(NUMBER.match(plain(line)))


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


# ---------------------------------------------------------------------------- beside a box
# What stands right beside a boxed number can change it: the minus of -\boxed{5}, or a unit behind it.

_CONTEXT = 60  # characters on each side of the box that are looked at

_FORMULA_BEFORE = re.compile(r"(?:[-/√]|\^\{?|\\sqrt\{?|\\[dt]?frac\{(?:[^{}]*\}\{)?)$")
_FORMULA_AFTER = re.compile(r"\\(?:sqrt|pi)\b|\^|[*/] ?[\d\\]")
_DENIAL = re.compile(r"is (?:wrong|incorrect|not (?:correct|right))\b")
_WORDS = re.compile(r"[%°]?[a-zA-Z /]*(?:_[23])?")  # `plain` writes cm² as cm_2
_BEGINS_A_UNIT = re.compile(rf"[%°]|(?:square|sq|cubic|{'|'.join(CURRENCIES.values())}|{SCALES})\b")


def _with_surroundings(before: str, boxed: str, after: str) -> str:
    """A boxed number with its unit, or "" if it is part of a formula or denied. Else the box as it is."""
    if not NUMBER.fullmatch(plain(boxed)):
        return boxed
    rest_of_line = after[:_CONTEXT].partition("\n")[0]
    following = plain(f"1 {rest_of_line}").removeprefix("1").lstrip()  # `plain` knows units by their number
    if _FORMULA_BEFORE.search(before[-_CONTEXT:]) or _FORMULA_AFTER.match(following):
        return ""
    if _DENIAL.match(following):
        return ""
    words = _WORDS.match(following)
    if words and _is_unit(words[0]):
        return f"{boxed} {words[0].replace('_', '^')}"
    return boxed


def _is_unit(words: str) -> bool:
    """Whether they begin with a measure, a currency or a scale. Any other word may just be prose."""
    first = re.split(r"[ /_]", words)[0]
    return bool(_BEGINS_A_UNIT.match(words)) or (is_measure(first) and first != "in")
