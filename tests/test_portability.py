"""Nothing depends on the default encoding, which on Windows is not UTF-8.

Ruff's PLW1514 sees a call only where it can tell that the object is a path. This goes by the names alone.
"""

import ast

from helpers import ROOT

ENCODING_AT = {"read_text": 0, "write_text": 1}  # its place among the arguments
FOLDERS = ("plaingrpo", "examples", "exercises", "benchmarks", "tests")


def source_files():
    files = [*ROOT.glob("*.py"), *(file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py"))]
    return [file for file in files if "stored" not in file.relative_to(ROOT).parts]


def lacks_encoding(call):
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    owner, _, name = ast.unparse(call.func).rpartition(".")
    if "encoding" in keywords:
        return False
    if name in ENCODING_AT:
        return bool(owner) and len(call.args) <= ENCODING_AT[name]
    if name == "open":
        mode = (call.args if owner else call.args[1:])[:1] or [keywords.get("mode", ast.Constant("r"))]
        return getattr(mode[0], "value", None) in ("r", "w", "a", "x", "r+", "w+", "a+")
    return owner == "subprocess" and "text" in keywords


def calls_without_encoding(source):
    return [
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call) and lacks_encoding(node)
    ]


def test_the_check_tells_text_from_bytes():
    assert len(calls_without_encoding("x.read_text(); x.write_text(y); open(x); x.open('w')")) == 4
    assert not calls_without_encoding("x.read_text('utf-8'); open(x, 'rb'); x.open('ab'); Image.open(x)")


def test_each_text_is_read_and_written_with_an_encoding():
    found = []
    for file in source_files():
        found += [f"{file}:{call.lineno}" for call in calls_without_encoding(file.read_bytes())]
    assert not found
