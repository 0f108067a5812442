"""The JSON and CSV readers and the spool return rows exactly, and refuse bad ones by line."""

import csv
import functools
import io
import json
import math
import os
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_rl import RunError, UserError
from megatron_rl.data.files import json_rows
from megatron_rl.data.files import text as text_module
from megatron_rl.data.files.json_rows import read_json
from megatron_rl.data.files.spool import Spool
from megatron_rl.data.files.tables import read_rows

JSON_LAYOUTS = {
    "array": json.dumps,
    "indented array": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "joined arrays": lambda rows: "".join(json.dumps([row]) for row in rows),
    "lines": lambda rows: "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "one line": lambda rows: "".join(map(json.dumps, rows)),
}
# These rows hold every kind of JSON token, so that a block can end inside any of them.
ROWS = [
    {"text": 'é 😀 "q" \\ \n ] } , [ {', "numbers": [-math.inf, math.nan, -1.5e-300, 10**30, -0.0]},
    {},
    {"words": [True, False, None], "nested": {"a": [{"b": []}], "": {}}, "long": "x" * 300},
]
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
# A line break within a cell is read as \n, and a byte-order mark that starts a line is dropped.
cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=12)


def read_file(path):
    rows = []
    read_rows(path, lambda row: rows.append(row.fields), ["prompt"])
    return rows


def read_text(text, on_problem=None):
    rows = []
    read_json(io.StringIO(text), "file", rows.append, on_problem)
    return rows


@pytest.mark.parametrize("layout", JSON_LAYOUTS)
def test_json_rows_are_exact_wherever_a_block_ends(layout, monkeypatch):
    for size in range(1, 130):
        monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", size)
        rows = [row.fields for row in read_text(JSON_LAYOUTS[layout](ROWS))]
        assert json.dumps(rows) == json.dumps(ROWS), size


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("layout", ["indented array", "lines"])
def test_json_is_read_in_each_encoding(layout, encoding, tmp_path):
    (tmp_path / "a.json").write_bytes(JSON_LAYOUTS[layout](ROWS).encode(encoding))
    assert json.dumps(read_file(tmp_path / "a.json")) == json.dumps(ROWS)


@pytest.mark.parametrize(
    "text", ['{"a": "\\ud83d", "b": 1e999}', '[{"a": "\\ud83d", "b": 1e999},]']
)
def test_lines_and_arrays_both_accept_what_python_accepts(text):
    assert [row.fields for row in read_text(text)] == [{"a": "\ud83d", "b": math.inf}]


def test_reading_continues_after_each_bad_line_and_keeps_line_numbers(monkeypatch):
    lines = [
        '{"n": 1}',
        "",
        '{"cut": [1,',
        '{"n": 4}',
        "not JSON",
        "7",
        '{\n  "indented": oops\n}',
        '{"cut": "in a string',
        '{"n": 11}',
        '{"n": 12',
    ]
    for size in [*range(1, 40), 1000]:
        monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", size)
        problems = []
        rows = read_text("\n".join(lines), problems.append)
        assert rows == [({"n": n}, f"file:{n}") for n in (1, 4, 11)]
        assert [int(str(problem).split(":")[1]) for problem in problems] == [3, 5, 6, 7, 10, 12]
        assert ["cut short" in str(problem) for problem in problems] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": oops}, {"a": 3}]', "file, row 2: not valid JSON: .*oops"),
        ('[{"a": 1}, 2]', "file, row 2: a row must be a JSON object, not int"),
        ('[{"a": 1}, ', "file, row 2: .*never closed; is the file cut short"),
        ('[{"a": 1}]\n{"a": 2}', "file:2: .*follows the end of the array"),
        ('[{"a": 1}, {"a": "caf\udce9"}]', "file, row 2: not UTF-8"),
        ("[" * 100_000, "file, row 1: the row is nested over 100 levels"),
    ],
    ids=["syntax", "not an object", "not closed", "text after it", "encoding", "nesting"],
)
def test_a_malformed_array_is_refused_by_row(text, message):
    with pytest.raises(UserError, match=message):
        read_text(text)


@pytest.mark.parametrize("start", ['{"a": 1}\n{"a": "', '[{"a": 1}, {"a": "'])
def test_an_oversized_row_is_refused_before_the_remaining_text_is_read(start, monkeypatch):
    for module in (json_rows, text_module):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 100_000)
    text = io.StringIO(start + "x" * 1_000_000)
    with pytest.raises(UserError, match="2: the row has over 100,000 characters"):
        read_json(text, "file", lambda row: None, None)
    assert text.tell() < 110_000


def test_a_long_row_is_parsed_a_logarithmic_number_of_times(monkeypatch):
    decoder = mock.Mock(wraps=json.JSONDecoder())
    monkeypatch.setattr(json_rows, "_DECODER", decoder)
    monkeypatch.setattr(json_rows, "BLOCK_CHARACTERS", 16)
    row = {"ids": list(range(10_000))}
    assert read_text(json.dumps(row, indent=1)) == [(row, "file:1")]
    assert decoder.raw_decode.call_count < 16


@pytest.mark.parametrize("layout", ["array", "lines"])
def test_nesting_is_read_up_to_100_levels(layout):
    def nested_row(levels):
        return {"a": json.loads("[" * (levels - 1) + "]" * (levels - 1))}

    (row,) = read_text(JSON_LAYOUTS[layout]([nested_row(100)]))
    assert row.fields == nested_row(100)
    with pytest.raises(UserError, match="1: the row is nested over 100 levels"):
        read_text(JSON_LAYOUTS[layout]([nested_row(101)]))


@settings(max_examples=100)
@given(
    st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encodings,
)
def test_csv_cells_are_read_exactly(tmp_path_factory, rows, delimiter, quoting, encoding):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("prompt", "a"), *rows])
    assert read_file(path) == [{"prompt": prompt, "a": cell} for prompt, cell in rows]


def test_a_csv_row_with_an_extra_cell_is_refused_by_line(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nq,1\nq,1,5\n")
    with pytest.raises(UserError, match=r"a.csv:3: the header has 2 cells, .* has 3.*quotes"):
        read_file(tmp_path / "a.csv")


def test_the_spool_returns_items_exactly_and_in_any_order():
    # A typed Arrow column would refuse or change each of these values.
    values = [4, "4", 4.0, None, 10**30, (1, "a"), {"b": 1, "a": 2}, {"c": b"\0"}, "\ud83d"]
    items = [{"value": value, "padding": "x" * 997 * n} for n in range(30) for value in values]
    spool = Spool("file")
    for item in items:
        spool.append(item)
    spool.finish()
    order = [*range(len(items)), *range(len(items) - 1, 0, -7)]
    assert len(spool) == len(items)
    assert [repr(spool[index]) for index in order] == [repr(items[index]) for index in order]


def test_the_spool_leaves_no_file_and_no_open_descriptor(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def count_open_files():
        targets = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum(target.startswith(str(tmp_path)) for target in targets)

    spool = Spool("file")
    spool.append("row")
    spool.finish()
    assert (list(tmp_path.iterdir()), count_open_files()) == ([], 1)
    del spool
    assert count_open_files() == 0


def test_a_full_temporary_folder_is_reported_with_advice(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", functools.partial(open, "/dev/full", "r+b"))
    with pytest.raises(RunError, match=r"index a.jsonl .* folder: No space left.*TMPDIR"):
        Spool("a.jsonl").append("x" * 100_000)
