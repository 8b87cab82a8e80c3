"""Files as people save them."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from plaingrpo import UserError
from plaingrpo.data.files import read_rows

from helpers import answers_of, load_data, write_rows

ROWS = [{"question": "Café, s'il vous plaît?", "answer": "007"}, {"question": "a\nb", "answer": "12,000,000"}]
CSV = 'question,answer\n"Café, s\'il vous plaît?",007\n"a\nb","12,000,000"\n'
SEMICOLONS = 'question;answer\nCafé, s\'il vous plaît?;007\n"a\nb";12,000,000\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAVED = {
    "clean.csv": CSV.encode(),
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-no-bom.csv": CSV.encode("utf-16-le"),
    "semicolons.csv": SEMICOLONS.encode(),
    "excel-hint.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "tabs.tsv": SEMICOLONS.replace(";", "\t").encode(),
    "blank-rows.csv": ("\n" + CSV.replace("007\n", "007\n,\n\n") + ",\n").encode(),
    "title.csv": f"My problems, May\n\n{CSV}".encode(),
    "names.CSV": CSV.replace("question,answer", " Question ,ANSWER ").encode(),
    "clean.jsonl": JSONL.encode(),
    "bom-crlf.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "names.jsonl": JSONL.replace('"answer"', '"Answer "', 1).encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "array.json": json.dumps(ROWS).encode(),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.csv.GZ": gzip.compress(CSV.encode("utf-16")),
    "joined.csv": CSV.replace("007\n", "007\n\ufeffquestion,answer\n").encode(),
    "spaced.csv": CSV.replace(",a", ", a").replace('",', '", ').encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_reads_like_the_clean_file(model, name):
    Path(name).write_bytes(SAVED[name])
    assert load_data(model, name).rows == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_encoding_reads_whatever_the_text_is_like(encoding):
    for text in (
        "é",
        "1",
        "±÷×§¶¬°µ¼½¾",
        "∑∫√∞≈≠≤≥ 🙂",
        "你好世界",
        "привет мир",
        "#$%^&*()_+{}:<>?~`!@",
        "\x1b[0m",
        "€ “a”",
    ):
        for content in (f"prompt\n{text}\n", f"prompt\n{text}", "prompt\n" + f"{text * 9}\n" * 40):
            if content.encode(encoding, "replace").decode(encoding) == content:
                Path("a.csv").write_bytes(content.encode(encoding))
                assert [
                    row["prompt"] for _, row in read_rows(Path("a.csv"), ["prompt"])
                ] == content.splitlines()[1:]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_line_inside_a_quoted_cell_is_no_header(model, delimiter):
    Path("a.csv").write_text(
        'question|answer\na|b\n"Name these:\nprompt,answer,target\n""ok"""|7\nc|d\n'.replace("|", delimiter),
        "utf-8",
    )
    assert answers_of(load_data(model, "a.csv")) == ["b", "7", "d"]


def test_parquet(model):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "data.parquet")
    assert load_data(model, "data.parquet").rows == ROWS


BROKEN = {
    "comma.csv": (b"question,answer\na,1\nb,1,200\n", "line 3: .*2 columns"),
    "short.csv": (b"question,answer\na,1\nb\n", "line 3: .*2 columns"),
    "quote.csv": (b'question,answer\na,1\n"b,2\nc,3\n', "line 3: .*quote"),
    "twice.csv": (b"question,answer,answer\na,1,2\n", "'answer' appears twice"),
    "case.csv": (b"question,answer,Answer\na,1,2\n", "in case"),
    "mixed.csv": ("question\né\n".encode() + b"\xe9\n", "line 3: .*UTF-8"),
    "western.csv": (CSV.encode("cp1252"), "line 2: .*UTF-8"),
    "russian.csv": ("question\nСколько?\n".encode("cp1251"), "line 2: .*UTF-8"),
    "japanese.jsonl": ('{"prompt": "いくつ"}'.encode("shift_jis"), "line 1: .*UTF-8"),
    "nul.csv": (b"question\nab\0\n", "line 2: a NUL"),
    "decimal.csv": (b"question;answer\na;4\nb;1,025\n", "line 3: .*ambiguous"),
    "price.csv": ("question;answer\na;-12,500 €\n".encode(), "line 2: .* is ambiguous"),
    "wrapped.json": (json.dumps({"data": ROWS}).encode(), r"\(data\).*--prompt_column"),
    "blank.csv": (b"question,answer\na,1\n,2\n", r"row 2 \(line 3\): .*empty"),
    "unnamed.csv": (b"text,label\na,1\n", r"\(text, label\).*--prompt_column"),
    "header.csv": (b"question,answer\n", "holds no rows"),
    "cut.jsonl": (b'{"prompt": "a"}\n{"prompt": "b', "line 2: .*valid JSON"),
    "cut.json": (b'[{"prompt": "a"},\n', "line 1: .*not valid JSON"),
    "twice.jsonl": (b'{"prompt": "a", "prompt": "b"}', "line 1: .*'prompt' appears twice"),
    "list.jsonl": (b'{"prompt": "a"}\n"b"\n', "line 2: .*an object"),
    "role.jsonl": (b'{"prompt": [{"content": "a"}]}', 'row 1 .*needs a "role"'),
    "surrogate.jsonl": (b'{"prompt": "\\ud800"}', "row 1 .*surrogate"),
    "deep.jsonl": (b'{"prompt": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "line 1: .*deeper than 64"),
    "abyss.jsonl": (b'{"prompt": "a", "x": ' + b"[" * 10**6, "line 1: .*deeper than 64"),
    "book.xlsx": (b"PK\x03\x04", "as JSONL"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "ended before"),
    "fake.parquet": (b"PAR1 nothing", "Parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_what_is_broken_is_refused_with_file_line_and_cause(model, name):
    Path(name).write_bytes(BROKEN[name][0])
    with pytest.raises(UserError, match=f"{name}.*{BROKEN[name][1]}"):
        load_data(model, name)


@pytest.mark.parametrize(("name", "text"), [("a.csv", "prompt\n{}\n"), ("a.jsonl", '\n{{"prompt": "{}"}}')])
def test_the_row_limit(model, name, text):
    Path(name).write_text(text.format("x" * 10_000_001), "utf-8")
    with pytest.raises(UserError, match=r"line 2: .*10,000,000"):
        load_data(model, name)


def test_a_cell_that_lists_column_names_is_no_header(model):
    question = "Which comes last: source, input, output, target, or sink?"
    Path("rows.csv").write_text(f'question,answer\n"{question}",sink\nAnd first?,source\n', "utf-8")
    assert [problem.row["question"] for problem in load_data(model, "rows.csv")] == [question, "And first?"]


def test_a_folder_from_save_to_disk(model):
    table = pyarrow.Table.from_pylist(ROWS)
    Path("saved").mkdir()
    with pyarrow.ipc.new_stream("saved/data-00000-of-00001.arrow", table.schema) as stream:
        stream.write_table(table)
    Path("saved/state.json").write_text(
        '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}', "utf-8"
    )
    Path("saved/dataset_info.json").write_text('{"features": {}, "splits": {}}', "utf-8")
    assert [problem.row for problem in load_data(model, "saved")] == ROWS


@pytest.mark.parametrize(
    "latex",
    [r"\frac{1}{2}", r"\boxed{7}", r"2 \times 3", r"\text{cm}", r"a \neq b", r"(1\right)", r"\sqrt{2}"],
)
def test_latex_in_json_needs_its_backslash_doubled(model, latex):
    Path("typed.jsonl").write_text(f'{{"prompt": "a"}}\n{{"prompt": "b", "answer": "{latex}"}}', "utf-8")
    with pytest.raises(UserError, match=r"line 2: .*backslash"):
        load_data(model, "typed.jsonl")
    assert answers_of(load_data(model, write_rows("right.jsonl", [{"prompt": "b", "answer": latex}]))) == [
        latex
    ]


@pytest.mark.parametrize("text", ["if x {\n\tto = 1\n\t\to.f()\n}", "a\tthe\nend\r\n\fChapter", "x\nequals"])
def test_real_control_characters_are_no_latex(model, text):
    assert load_data(model, write_rows("code.jsonl", [{"prompt": text}])).rows == [{"prompt": text}]


def test_a_comma_in_metadata_stops_nothing(model):
    Path("rows.csv").write_text("question;answer;views\nWhy 1,025?;4;1,025\n", "utf-8")
    assert load_data(model, "rows.csv").rows == [{"question": "Why 1,025?", "answer": "4", "views": "1,025"}]
