"""The journal's records, whole and torn."""

from hypothesis import given
from hypothesis import strategies as st

from ptaskd.ipc import journal
from ptaskd.model.task import Outcome, Reason

streams = st.none() | st.binary(max_size=50)
outcomes = st.builds(
    Outcome,
    reason=st.none() | st.sampled_from(Reason),
    error=st.none() | st.text(st.characters(), max_size=20) | st.just("not UTF-8: \udcff"),
    exit_code=st.none() | st.integers(0, 255),
    signal=st.none() | st.integers(1, 64),
    cpu_time=st.none() | st.floats(0, 1e6),
    peak_memory=st.none() | st.integers(0, 1 << 50),
    crashed=st.booleans(),
    stdout=streams,
    stderr=streams,
)
some_outcomes = st.lists(outcomes, min_size=1, max_size=6)
positions = st.integers(0, 1 << 43)
TOKEN = "0123456789abcdef"


def write(outcomes, position):
    """The bytes of an end for each outcome, and the offset at which each record ends."""
    data, ends = b"", []
    for task, outcome in enumerate(outcomes):
        data += journal.frame(journal.encode_end(task, TOKEN, outcome), position + len(data))
        ends.append(len(data))
    return data, ends


def read(data, position):
    return [record.outcome for record in journal.decode(data, position)]


@given(some_outcomes, positions)
def test_outcomes_come_back_as_they_were_written(outcomes, position):
    data, _ = write(outcomes, position)
    assert read(data, position) == outcomes


@given(some_outcomes, positions, st.data())
def test_a_damaged_journal_gives_exactly_the_records_before_the_damage(outcomes, position, draw):
    data, ends = write(outcomes, position)
    offset = draw.draw(st.integers(0, len(data) - 1))
    whole = outcomes[: sum(end <= offset for end in ends)]
    flipped = bytes([data[offset] ^ draw.draw(st.integers(1, 255))])
    assert read(data[:offset], position) == whole
    assert read(data[:offset] + flipped + data[offset + 1 :] + bytes(8), position) == whole


@given(some_outcomes, positions, st.integers(1, 1 << 30))
def test_the_bytes_of_an_older_position_are_no_records(outcomes, position, later):
    data, _ = write(outcomes, position)
    assert read(data, position + later) == []


@given(some_outcomes, positions)
def test_a_page_of_zeros_is_no_record(outcomes, position):
    data, _ = write(outcomes, position)
    assert read(data + bytes(4096), position) == outcomes
    assert read(bytes(4096), 0) == []
