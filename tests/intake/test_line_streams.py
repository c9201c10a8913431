"""However bytes arrive and however their file was saved, they give the same tasks."""

import io
import json
import os
import tempfile
from contextlib import ExitStack
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptaskd.config.paths import Paths
from ptaskd.config.settings import parse_settings
from ptaskd.intake import lines
from ptaskd.intake.drafts import Drafter
from ptaskd.intake.spool import Spool
from ptaskd.model.options import OPTIONS
from ptaskd.model.task import MAX_LINE, Selection
from ptaskd.store import Store

BOM = b"\xef\xbb\xbf"
SHELL, DATA = (Drafter(parse_settings(Paths("/"), {}, flags), {}) for flags in ({}, {"handler": "cat"}))


class Trickle(io.BufferedIOBase):
    """A stream whose reads end where its pieces do, as a pipe's may."""

    def __init__(self, pieces):
        self.left = [piece for piece in reversed(pieces) if piece]

    def read1(self, size):
        piece = self.left.pop() if self.left else b""
        self.left += [piece[size:]] * (len(piece) > size)
        return piece[:size]


def from_file(drafter, pieces, null=False):
    return [draft for some in lines.read(drafter, Trickle(pieces), null) for draft in some]


def from_fifo(drafter, pieces, choose):
    """Through a real pipe and spool. `choose` says whether to take lines in, and whether to reclaim, each time."""
    with ExitStack() as stack:
        spool, drafts, committed = Spool(stack.enter_context(tempfile.TemporaryDirectory()) + "/spool"), [], [0]
        spool.create()
        reader, writer = os.pipe2(os.O_NONBLOCK)
        stack.callback(os.close, reader)

        def take_in():
            while found := spool.read(committed[0]):
                drafts.extend(filter(None, (lines.parse(drafter, line) for line in found.lines)))
                committed[0] = found.position

        for piece in pieces:
            while piece:
                piece = piece[os.write(writer, piece) :]
                spool.fill(reader, require_newline=False)
            if choose():
                take_in()
            if choose() and (reclaimable := spool.reclaimable(committed[0])):
                spool.reclaim(*reclaimable)
        os.close(writer)
        spool.fill(reader, require_newline=False)
        take_in()
        return drafts


def gist(drafts):
    return [(draft.kind, draft.command, draft.options, draft.rejection) for draft in drafts]


def cut(stream, places):
    return [stream[start:end] for start, end in pairwise(sorted([0, *places, len(stream)]))]


WORDS = [b"\n", b"\n", b"\r\n", b"\r", b"\0", b" ", b"#", b"'", BOM, b"echo a", "é".encode(), b'{"command": "a"}']
fragments = st.one_of(
    st.sampled_from(WORDS),
    st.sampled_from(WORDS),
    st.binary(max_size=8),
    st.sampled_from([190, 4096, 131_072, MAX_LINE - 3, MAX_LINE, MAX_LINE + 4]).map(lambda size: (b"x", size)),
)


@given(st.lists(fragments, max_size=12), st.sampled_from([SHELL, DATA]), st.randoms(use_true_random=True))
@settings(max_examples=100)
def test_any_stream_cut_at_any_places_gives_the_same_tasks(parts, drafter, random):
    parts = [part if isinstance(part, bytes) else part[0] * part[1] for part in parts]
    stream = b"".join(parts)
    seams = [len(b"".join(parts[:count])) + random.randint(-2, 2) for count in range(len(parts))]
    places = [*seams, *(random.randint(0, len(stream)) for _ in range(4))]
    pieces = cut(stream, [place for place in places if 0 <= place <= len(stream) and random.random() < 0.6])
    expected = [draft for each in enumerate(stream.split(b"\n"), 1) if (draft := lines.parse(drafter, *each[::-1]))]
    assert from_file(drafter, pieces) == expected
    assert gist(from_fifo(drafter, pieces, lambda: random.random() < 0.5)) == gist(expected)
    assert from_file(drafter, pieces, null=True) == from_file(drafter, [stream], null=True)


@pytest.mark.parametrize("extra", [0, 1, 2, 3])
def test_longest_line_does_not_count_its_bom_and_line_end(extra):
    line = b"x" * (MAX_LINE + extra)
    pieces = [BOM + line, b"\r", b"\nnext\n"]
    for first, second in (from_file(DATA, pieces), from_fifo(DATA, pieces, lambda: True)):
        assert (first.command == line, first.rejection is None) == (not extra, not extra)
        assert second.command == b"next"


def test_line_behind_an_overlong_one_does_not_wait_for_more_input():
    stream = Trickle([b"x" * 2 * MAX_LINE, b"x\nnext\n", b"later\n"])
    next(some for some in lines.read(SHELL, stream) if any(draft.command == b"next" for draft in some))
    assert stream.left == [b"later\n"]


def test_reclaim_that_comes_late_or_was_killed_does_no_harm(tmp_path):
    (tmp_path / "spool.0badf00d.tmp").touch()
    (spool := Spool(str(tmp_path / "spool"))).create()
    assert os.listdir(tmp_path) == ["spool"]
    with open(spool.path, "ab") as file:
        file.write(b"a\nb\nc\n")
    for position in (4, 2):
        spool.reclaim(spool.stream(), position)
    assert spool.read(0).lines == [b"c"]


CLEAN = 'echo "café"\n# a note\n{"command": ["echo", "€"]}\necho \'a  b\'\n'


@pytest.mark.parametrize("drafter", [SHELL, DATA], ids=["shell", "data"])
@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r\n", 2).encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig")[:-2],
        CLEAN.rstrip().encode(),
        ("\n\n" + CLEAN.replace("\n", "\n \t\r\n") + "\n\n").encode(),
        b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
    ],
    ids=["bom", "crlf", "mixed", "notepad", "no-last-newline", "blank-lines", "files-joined"],
)
def test_file_as_people_save_it_gives_the_tasks_of_a_clean_one(drafter, saved):
    shell = ['echo "café"', "echo\0€", "echo 'a  b'"]
    commands = [draft.command.decode() for draft in from_file(drafter, [saved])]
    assert commands == (shell if drafter is SHELL else CLEAN.splitlines())


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("drafter", [SHELL, DATA], ids=["shell", "data"])
def test_no_line_of_a_file_in_a_wide_encoding_runs(drafter, encoding):
    drafts = from_file(drafter, [CLEAN.replace("\n", "\r\n").encode(encoding)])
    assert drafts
    assert all("save the file as UTF-8" in draft.rejection for draft in drafts)


def test_json_line_may_have_spaces_around_its_brace():
    assert [draft.command for draft in from_file(SHELL, [b' { "command" : "a" } \n\t{"command": "b"}'])] == [b"a", b"b"]


def test_file_with_only_cr_for_line_ends_is_rejected():
    [draft] = from_file(SHELL, [b"# a note\recho a\recho b\r"])
    assert "LF or CRLF" in draft.rejection


TEXTS = ["", "a", "*", "[", "1", "1-9223372036854775807", "0001-01-01", "9999-12-31T23:59", "\ud800", "\udce9", "\0"]
SCALARS = [*TEXTS, None, True, 0, -1, 0.5, 1 << 64, 10**400, float("inf"), float("nan")]
SHAPES = [lambda x: x, lambda x: [x], lambda x: [[x]], lambda x: {"a": x}, lambda x: {str(x): 1}]


def test_no_json_line_can_stop_the_intake(tmp_path):
    (paths := Paths(tmp_path)).create()
    odd = [{key: shape(value)} for key in ("command", *OPTIONS) for shape in SHAPES for value in SCALARS]
    drafts = [lines.parse(SHELL, json.dumps({"command": "true"} | options).encode()) for options in odd]
    with Store(paths, parse_settings(paths, {}, {})) as store:
        store.enqueue.ingest("stream", 1, drafts)
        tasks = list(store.queries.tasks(store.queries.select(Selection())))
    assert len(tasks) == len(odd)
    assert {task.reason for task in tasks} >= {None, "rejected"}
    assert json.dumps([task.to_json() for task in tasks], ensure_ascii=False).encode()
