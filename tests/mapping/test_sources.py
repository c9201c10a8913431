"""The sources of `ptaskd map`, and their combinations."""

import os
import subprocess
import tracemalloc
from contextlib import ExitStack
from itertools import islice, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptaskd.errors import UsageError
from ptaskd.mapping.sources import Inputs, grid, split_arguments
from ptaskd.model.task import MAX_LINE


@pytest.fixture
def inputs_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as cleanup:

        def build(line="", grids=(), **options):
            return Inputs([*map(grid, grids), *split_arguments(line.split())[1]], cleanup, **options)

        yield build


@pytest.fixture
def pipe():
    """The path of a pipe's reading end, and its writing end."""
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as writer:
        yield f"/dev/fd/{reading}", writer


def shown(inputs):
    return " ".join(b"|".join(each.values).decode() for each in inputs)


def test_the_template_ends_at_the_first_source():
    words, specs = split_arguments(["echo", "a:::b", ":::", "-x", "", "::::", "f", "g", ":::+", "y"])
    assert words == ["echo", "a:::b"]
    assert [tuple(spec) for spec in specs] == [
        (":::", ["-x", ""], False),
        ("::::", ["f"], False),
        ("::::", ["g"], False),
        (":::", ["y"], True),
    ]


@given(st.lists(st.lists(st.text("ab ", max_size=2), max_size=4), min_size=1, max_size=4), st.integers(1, 5))
def test_sources_give_every_combination_in_order(lists, at_a_time):
    with ExitStack() as cleanup:
        inputs = Inputs(split_arguments([word for items in lists for word in (":::", *items)])[1], cleanup)
        taken = []
        while not inputs.done:
            taken += inputs.take(at_a_time)
    expected = [tuple(map(str.encode, values)) for values in product(*lists)]
    assert taken == list(enumerate(expected, 1))
    assert (inputs.count, inputs.names) == (len(expected), [None] * len(lists))


def test_paired_sources_vary_together(inputs_of, tmp_path):
    (tmp_path / "f").write_text("p\nq\n")
    assert shown(inputs_of("::: 1 2 ::: a b :::+ x y ::::+ f")) == "1|a|x|p 1|b|y|q 2|a|x|p 2|b|y|q"


def test_lines_lose_their_bom_and_cr_and_blank_ones_are_skipped(inputs_of, tmp_path):
    (tmp_path / "f").write_bytes(b'\xef\xbb\xbfa\r\n\n \t\n# b\n {"c": 1} \n\xff')
    assert [each.values for each in inputs_of(":::: f")] == [(b"a",), (b"# b",), (b' {"c": 1} ',), (b"\xff",)]


def test_items_that_end_in_nul_keep_every_byte(inputs_of, tmp_path):
    (tmp_path / "f").write_bytes(b"\xef\xbb\xbfa\r\0\0 \0b\nc")
    assert [each.values for each in inputs_of(":::: f", null=True)] == [(b"\xef\xbb\xbfa\r",), (b" ",), (b"b\nc",)]


def test_a_pipe_gives_inputs_before_it_ends(inputs_of, pipe):
    path, writer = pipe
    inputs = inputs_of(f":::: {path} ::: x y")
    assert (inputs.count, inputs.names) == (None, [None, None])
    writer.write(b"a\nb")
    assert shown(inputs.take(1)) == "a|x"
    assert inputs.descriptor is None
    assert shown(inputs.take()) == "a|y"
    assert inputs.descriptor is not None
    assert not inputs.done
    writer.close()
    assert inputs.take() == [(3, (b"b", b"x")), (4, (b"b", b"y"))]
    assert inputs.done


@pytest.mark.parametrize(
    ("line", "expected"), [("::: 1 2 :::: {}", "1|a 1|b 2|a 2|b"), (":::: {} :::+ 1 2", "a|1 b|2")]
)
def test_a_pipe_can_be_an_inner_or_a_paired_source(inputs_of, pipe, line, expected):
    path, writer = pipe
    writer.write(b"a\nb\n")
    writer.close()
    assert shown(inputs_of(line.format(path))) == expected


def test_a_bad_line_of_a_pipe_is_left_out_and_reported(inputs_of, pipe):
    path, writer = pipe
    writer.write(b"a\nb\0c\nd\n\0\n")
    writer.close()
    inputs = inputs_of(f":::: {path}")
    assert shown(inputs) == "a d"
    assert inputs.error == f"{path}, line 2: it has a NUL byte; for items that end in NUL, add -0 (2 left out in all)"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\n\nb\0", "f, line 3: it has a NUL byte"),
        ("a\n".encode("utf-16"), "f, line 1: .* save the file as UTF-8"),
        (b"a\n" + b"x" * (MAX_LINE + 1), "f, line 2: it is longer than 1 MiB"),
    ],
    ids=["nul", "utf-16", "long"],
)
def test_a_file_with_a_bad_line_is_refused(inputs_of, tmp_path, content, message):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        inputs_of(":::: f")


def test_a_file_that_changes_keeps_its_inputs(inputs_of, tmp_path):
    (tmp_path / "f").write_text("a\nb\n")
    inputs = inputs_of("::: 1 2 :::: f")
    assert shown(inputs.take(1)) == "1|a"
    (tmp_path / "f").write_text("changed\n")
    assert shown(inputs) == "1|b 2|a 2|b"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("0.1,007,,a=b", "0.1 007  a=b"),
        ("1..3,7", "1 2 3 7"),
        ("1..-1", "1 0 -1"),
        ("08..11", "08 09 10 11"),
        ("0..10..5,9..0..4", "0 5 10 9 5 1"),
        ("../a,v1..v2,..", "../a v1..v2 .."),
    ],
)
def test_a_grid_lists_values_and_ranges(inputs_of, values, expected):
    inputs = inputs_of(grids=[f"x={values}"])
    assert (shown(inputs), inputs.names, inputs.count) == (expected, ["x"], expected.count(" ") + 1)


@pytest.mark.parametrize(
    ("colsep", "line", "expected"),
    [
        (",", ",a,, b", "|a|| b"),
        (".", "a.b", "a|b"),
        ("\\t", "a\t\tb", "a||b"),
        (" +", "a  b", "a|b"),
        ("(,|;)", "a;b", "a|b"),
    ],
)
def test_colsep_splits_each_line(inputs_of, tmp_path, colsep, line, expected):
    (tmp_path / "f").write_text(f"{line}\r\n")
    assert shown(inputs_of(":::: f", colsep=colsep)) == expected


def test_columns_are_counted_only_if_all_lines_agree(inputs_of):
    assert inputs_of("::: a,b c,d", grids=["n=1"], colsep=",").names == ["n", None, None]
    assert inputs_of("::: a,b c", colsep=",").names is None


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ("::: a b :::+ x", {}, "unequal lengths, 2 and 1"),
        (":::+ x", {}, "no source before it"),
        ("::::", {}, "no file after it"),
        (":::: missing", {}, "cannot read missing: No such file"),
        (":::: .", {}, "cannot read .: Is a directory"),
        (":::: - -", {}, "stdin can be only one"),
        ("::: a " * 101, {}, "the most is 100"),
        ("", {"grids": ["x"]}, "has no values"),
        ("", {"grids": ["1=a"]}, "cannot be a name"),
        ("", {"grids": ["x=0.1..0.5"]}, "not a range of whole numbers"),
        ("", {"grids": ["x={1..5}"]}, "write 1..10"),
        ("", {"grids": ["x=1..5..0"]}, "not a range of whole numbers"),
        ("", {"grids": ["x=1", "X=2"]}, "two sources are named 'x'"),
        ("::: a", {"colsep": "||"}, "matches the empty text"),
        ("::: a", {"colsep": "(("}, "not a regular expression"),
        ("::: a", {"colsep": "[[:space:]]"}, "not a regular expression"),
        ("::: a", {"colsep": "a{99999999999}"}, "not a regular expression"),
        ("::: a,b c", {"colsep": ",", "grids": ["n=1"]}, "the same number of columns"),
        ("::: a b ::: c d", {"most": 3}, "more than 3 inputs"),
        ("", {"grids": ["n=1..1000000000"], "most": 5_000_000}, "more than 5,000,000 inputs"),
    ],
)
def test_bad_sources_are_refused(inputs_of, line, options, message):
    with pytest.raises(UsageError, match=message):
        inputs_of(line, **options)


def test_an_endless_pipe_is_refused_at_the_limit(inputs_of):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as producer:
        with pytest.raises(UsageError, match="more than 100,000 inputs"):
            inputs_of(f":::: /dev/fd/{producer.stdout.fileno()}", most=100_000)
        producer.kill()


def test_an_empty_source_ends_the_inputs_at_once(inputs_of, pipe):
    assert shown(inputs_of(":::", grids=["n=1..1000000000000"])) == ""
    assert shown(inputs_of(f":::: {pipe[0]} :::")) == ""


def test_large_sources_are_not_held_in_memory(inputs_of, tmp_path):
    (tmp_path / "f").write_bytes(b"".join(b"%01000d\n" % number for number in range(20_000)))
    tracemalloc.start()
    try:
        inputs = inputs_of(":::: f", grids=["n=1..1000000000"])
        (last,) = islice(inputs, 40_000, 40_001)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (inputs.count, last) == (20_000 * 10**9, (40_001, (b"3", b"0" * 1000)))
    assert peak < 5 << 20
