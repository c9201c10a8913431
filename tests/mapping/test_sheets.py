"""Sheets as people save them give the same inputs as a clean one."""

import csv
import io
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.errors import UsageError
from ptaskd.mapping.sources import Inputs, sheet

HEADER = ["sample", "dose", "note"]
ROWS = [["007", "1,5", "a; b"], ["1e3", "2,25", 'two\nlines, "quoted"'], [" Zoë ", "-0", ""]]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Returns the names, the rows and the notes of a sheet."""
    monkeypatch.chdir(tmp_path)

    def read_sheet(content, template="", **options):
        (tmp_path / "s.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        with ExitStack() as cleanup:
            inputs = Inputs([sheet("s.csv")], cleanup, template=[template], **options)
            return inputs.names, [[value.decode() for value in each.values] for each in inputs], inputs.notes

    return read_sheet


def saved(rows, delimiter=",", **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


WAYS = {
    "clean": lambda by: saved([HEADER, *ROWS], by),
    "bom": lambda by: "\ufeff" + saved([HEADER, *ROWS], by, quoting=csv.QUOTE_ALL),
    "crlf": lambda by: saved([HEADER, *ROWS], by).replace("\n", "\r\n"),
    "cr": lambda by: saved([HEADER, *ROWS], by).replace("\n", "\r"),
    "no last newline": lambda by: saved([HEADER, *ROWS], by).removesuffix("\n"),
    "empty rows": lambda by: saved([[], ["", "", ""], HEADER, [], ROWS[0], ["", " ", ""], *ROWS[1:], [" "]], by),
    "empty columns at the end": lambda by: saved([[*row, "", ""] for row in (HEADER, *ROWS)], by),
    "title": lambda by: saved([["Samples, March; final"], HEADER, *ROWS], by),
    "padded titles": lambda by: saved([["Samples", "", ""], ["2027", "", ""], ["", "", ""], HEADER, *ROWS], by),
    "a title that is a name": lambda by: saved([["Sample"], HEADER, *ROWS], by),
    "sep line": lambda by: f"sep={by}\n" + saved([HEADER, *ROWS], by),
    "untidy header": lambda by: saved([[" Sample", "DOSE\N{NO-BREAK SPACE}", " Note "], *ROWS], by),
}


@pytest.mark.parametrize("template", ["run {Sample/.} {note}", "run {1}"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("way", WAYS)
def test_a_saved_sheet_reads_like_a_clean_one(read, way, delimiter, template):
    assert read(WAYS[way](delimiter), template)[:2] == (HEADER, ROWS)


@given(
    rows=st.lists(st.lists(st.text("a1 ,;\t\n\"'é", max_size=5), min_size=3, max_size=3), max_size=5),
    delimiter=st.sampled_from(",;\t"),
)
def test_cells_come_back_as_they_were_written(read, rows, delimiter):
    filled = [row for row in rows if "".join(row).strip()]
    assert read(saved([HEADER, *rows], delimiter), "{dose}") == (HEADER, filled, [])


def test_the_templates_names_find_the_header_below_any_preamble(read):
    assert read("Exported,2027-01-31\nby,lab\nsample,dose\na,1\n", "{sample}") == (HEADER[:2], [["a", "1"]], [])
    assert read("Samples\nsample\na\n", "{sample}") == (["sample"], [["a"]], [])


def test_a_header_that_was_guessed_below_a_title_is_pointed_out(read):
    assert read("Samples\n\nsample,dose\na,1\n", "{1}")[2] == [
        "s.csv: line 3 is taken as the header, and what is above it as a title"
    ]


@pytest.mark.parametrize("template", ["{dose}", "{}"])
def test_one_column_keeps_its_decimal_commas(read, template):
    assert read("dose\n1,5\n2\n2,5\n", template) == (["dose"], [["1,5"], ["2"], ["2,5"]], [])


def test_a_space_after_the_delimiter_is_dropped_only_if_every_row_has_one(read):
    assert read('a, b\n1, 2\n3, " 4,5"\n')[1] == [["1", "2"], ["3", " 4,5"]]
    assert read("a, b\n1, 2\n3,4\n")[1] == [["1", " 2"], ["3", "4"]]
    assert read("a,b\n1, 2\n")[1] == [["1", " 2"]]


def test_a_column_needs_no_name(read):
    assert read(",value\n0,a\n") == ([None, "value"], [["0", "a"]], [])


def test_colsep_names_the_delimiter(read):
    assert read("a|b,c\n1|2,3\n", colsep="|") == (["a", "b,c"], [["1", "2,3"]], [])


@pytest.mark.parametrize("template", ["{a}", "{1}"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'a,b,c\n"1\n1",2,3\n\n4,5\n', "s.csv, line 5: it has 2 cells, but the header on line 1 has 3"),
        (b"a;b\nx;1,5\ny;2,5\n3,5\n", "s.csv, line 4: it has 1 cell, but"),
        (b"a,b\n1,2,5\n", "s.csv, line 2: it has 3 cells, but the header on line 1 has 2"),
        (b"Title\na,b, A\n1,2,3\n", "s.csv, line 2: the column 'a' is repeated"),
        (b"a,b\n" + b"1,2\n" * 50_000 + b"Zo\xeb,3\n", "s.csv, line 50002: it is not UTF-8"),
        ("a,b\n".encode("utf-16-le"), "s.csv, line 1: it is not UTF-8"),
        (b'a,b\n1,2\n3,"4\n5,6\n', 's.csv, line 3: a cell that begins with " does not end with one'),
        (b"a,b\n1," + b"x" * (1 << 20), "s.csv, line 2: it is longer than 1 MiB"),
        (b"\n\n", "s.csv has no header"),
    ],
    ids=["short", "one cell", "long", "repeated", "latin-1", "utf-16", "open quote", "huge", "empty"],
)
def test_a_bad_sheet_is_refused_before_any_input(tmp_path, content, message, template):
    (tmp_path / "s.csv").write_bytes(content)
    with ExitStack() as cleanup, pytest.raises(UsageError, match=message):
        Inputs([sheet(str(tmp_path / "s.csv"))], cleanup, template=[template])


def test_no_task_runs_if_the_last_row_is_bad(batch):
    (batch / "s.csv").write_text("name,size\n" + "a,1\n" * 20_000 + "b\n")
    assert "s.csv, line 20002: " in batch.run("map", "--csv", "s.csv", "touch {name}", code=2).stderr
    assert not (batch / "a").exists()


def test_a_note_says_when_what_looks_like_a_column_stays_text(batch):
    def note(*template):
        return batch.run("map", "--dry-run", "--csv", "s.csv", *template).stderr

    (batch / "s.csv").write_text("Sample Name,dose\na,1\n")
    assert note("echo {foo}") == (
        "ptaskd: {foo} stays text, and all items are added at the end of the command, "
        "because no input has that name; the names are {sample name}, {dose}\n"
    )
    for others in ([], ["{dose}"]):
        assert "put it in quotes, as in '{Sample Name}'" in note("echo", "{Sample", "Name}", *others)
    assert note("echo {Sample Name} {foo}") == note("echo ${HOME} {{dose}} {a,b}") == ""
