"""The command line: which measures run, and the exit code."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmark import (
    backlog,
    backups,
    batches,
    dashboard,
    disk,
    fleet,
    functions,
    hosts,
    idle,
    mapping,
    report,
    response,
    soak,
    throughput,
)
from benchmark.figures import Figure
from benchmark.timing import NotDone
from benchmark.workspace import Skipped, Workspace

Measure = Callable[[Workspace], Iterator[Figure]]

MEASURES: dict[str, Measure] = {
    measure.__name__: measure
    for measure in (
        *(throughput.plain, throughput.shell, throughput.call, throughput.cost),
        *(throughput.files, throughput.crowd, throughput.peers),
        *(response.latency, response.delay, response.startup, idle.idle),
        *(batches.batch, batches.script, disk.disk),
        *(mapping.grouped, mapping.items, mapping.pipe, mapping.results),
        *(functions.executor, functions.huey, functions.futures),
        *(backlog.submit, backlog.million, backlog.blocked, dashboard.dashboard, backups.backup),
        *(hosts.postgres, hosts.handover, hosts.queue, fleet.connections, fleet.distant, fleet.fleet),
        *(batches.stream, soak.max_disk, soak.max_store, soak.soak),
    )
}


def main() -> None:
    """Exits 1 if some work was not done. A missed target is a result, not an error."""
    arguments = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.pop("PTASKD_DIR", None)
    began = time.monotonic()
    print(report.machine(arguments.scratch), report.HEADER, sep="\n\n", flush=True)
    try:
        done = [_take(name, arguments) for name in arguments.measures or MEASURES]
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    quick = " With `--quick` the figures mean nothing." if arguments.quick else ""
    print(f"\nThe run took {(time.monotonic() - began) / 60:.1f} minutes.{quick}")
    sys.exit(0 if all(done) else 1)


def _take(name: str, arguments: argparse.Namespace) -> bool:
    with tempfile.TemporaryDirectory(prefix="ptaskd-bench-", dir=arguments.scratch) as scratch:
        workspace = Workspace(Path(scratch), arguments.quick, 1 if arguments.quick else arguments.rounds)
        try:
            for figure in MEASURES[name](workspace):
                print(report.row(figure), flush=True)
        except (Skipped, NotDone) as error:
            print(report.absent_row(name, str(error)), flush=True)
            return isinstance(error, Skipped)
    return True


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Measure the ptaskd that is installed for this Python, and print a Markdown table.",
        epilog="measures:\n" + "\n".join(f"  {name:13}{measure.__doc__}" for name, measure in MEASURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("measures", metavar="MEASURE", nargs="*", help="default: all")
    parser.add_argument("--rounds", metavar="N", type=int, default=5, help="for each median of a rate (default: 5)")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that everything runs")
    parser.add_argument(
        "--scratch",
        metavar="DIR",
        type=lambda given: Path(given).resolve(),
        default=tempfile.gettempdir(),
        help="where the pools go (default: the temporary directory)",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.measures if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]!r}; choose from {', '.join(MEASURES)}")
    if arguments.rounds < 1 or not arguments.scratch.is_dir():
        parser.error("--rounds needs a number from 1, and --scratch a directory that exists")
    return arguments
