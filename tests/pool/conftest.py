from pathlib import Path

import pytest
from harness import require

# With the monotonic clock left alone, libfaketime 0.9.10 refuses the call that `time.sleep` makes.
SLEEP_BY_SELECT = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds) and None\n"


@pytest.fixture
def set_clock(pool, tmp_path):
    """Moves the wall clock of the pool's processes, and of no others, to so many seconds from the truth."""
    library = require(next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None), "libfaketime")
    offset = tmp_path / "offset"
    (tmp_path / "sitecustomize.py").write_text(SLEEP_BY_SELECT)
    pool.env |= {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": str(tmp_path),
        "FAKETIME_TIMESTAMP_FILE": str(offset),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_DISABLE_SHM": "1",
        "NO_FAKE_STAT": "1",
    }

    def step(seconds):
        (tmp_path / "draft").write_text(f"{seconds:+}\n")
        (tmp_path / "draft").rename(offset)

    step(0)
    return step
