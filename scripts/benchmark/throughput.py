"""Tasks a second, from the first write to the FIFO until `ptaskd wait` returns."""

import os
import sysconfig
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmark.figures import Figure, at_least, compare_rates, number
from benchmark.peers import PEERS, Peer, xargs_trial
from benchmark.pools import EMPTY_FUNCTION, Pool, started
from benchmark.timing import Trial, expect, medians, run
from benchmark.workspace import WORKERS, Workspace, numbered

PLAIN = "/bin/true {}"


def plain(workspace: Workspace) -> Iterator[Figure]:
    """Plain commands, against xargs."""
    count = workspace.size(5000, 20)
    with started(workspace) as pool:
        theirs = xargs_trial(["/bin/true"], numbered("{}", count))
        seconds = medians(workspace.rounds, pool.trial(numbered(PLAIN, count)), theirs)
    yield compare_rates("Plain commands (`/bin/true N`), against `xargs -P4 -n1`", count, *seconds, at_least(1))


def cost(workspace: Workspace) -> Iterator[Figure]:
    """Where the CPU time of a trivial task goes."""
    count = workspace.size(5000, 10)
    for what, flags in (("a plain command", []), ("an empty `--call`", ["--call", EMPTY_FUNCTION])):
        with started(workspace, *flags) as pool:
            pool.work_through(numbered(PLAIN, workspace.size(100, 1)))
            before = pool.cpu_times()
            pool.work_through(numbered(PLAIN, count))
            own, tasks = ((now - then) / count * 1e6 for now, then in zip(pool.cpu_times(), before, strict=True))
        split = f"{own:,.0f} in the pool, {tasks:,.0f} in the task's process"
        yield Figure(f"CPU time of {what}", own + tasks, " µs", None, split)
    earlier = sum(os.times()[2:4])
    xargs_trial(["/bin/true"], numbered("{}", count))()
    yield Figure("CPU time of a plain command under xargs", (sum(os.times()[2:4]) - earlier) / count * 1e6, " µs")


def shell(workspace: Workspace) -> Iterator[Figure]:
    """Lines that need a shell, against xargs with bash."""
    count = workspace.size(3000, 20)
    lines, output = numbered("echo $(({} * 1))", count), numbered("{}", count)
    with started(workspace) as pool:
        seconds = medians(workspace.rounds, _printing(pool, lines, output), xargs_trial(["bash", "-c"], lines, output))
    yield compare_rates("Shell lines, against `xargs -P4 -n1 bash -c`", count, *seconds, at_least(0.95))


def call(workspace: Workspace) -> Iterator[Figure]:
    """--call of an empty function, against xargs on plain commands."""
    count, factor = workspace.size(2500, 10), 8
    with started(workspace, "--call", EMPTY_FUNCTION) as pool:
        theirs = xargs_trial(["/bin/true"], numbered("{}", count))
        seconds = medians(workspace.rounds, pool.trial(numbered("{}", factor * count)), lambda: factor * theirs())
    what = "`--call` of an empty function, against xargs on plain commands"
    yield compare_rates(what, factor * count, *seconds, at_least(8))


def files(workspace: Workspace) -> Iterator[Figure]:
    """Real work: hashing and compressing the sources of Python's library, against xargs."""
    sources = list(islice(_library_sources(), workspace.size(2000, 10)))
    lines, count = b"".join(os.fsencode(path) + b"\n" for path in sources), len(sources)
    size = f"{count:,} files, {number(sum(path.stat().st_size for path in sources) / 2**20)} MiB"

    sums = run(["xargs", "-d", r"\n", "sha256sum", "--"], lines)
    with started(workspace, "--handler", "sha256sum --") as pool:
        seconds = medians(workspace.rounds, _printing(pool, lines, sums), xargs_trial(["sha256sum", "--"], lines, sums))
    yield compare_rates(f"`sha256sum` on {size}, against xargs", count, *seconds, None)

    copies = workspace.directory()
    for index, path in enumerate(sources):
        (copies / str(index)).write_bytes(path.read_bytes())
    lines = numbered(f"{copies}/{{}}", count)
    with started(workspace, "--handler", "gzip -k --") as pool:
        trials = pool.trial(lines), xargs_trial(["gzip", "-k", "--"], lines)
        seconds = medians(workspace.rounds, *(partial(_compressing, trial, copies, count) for trial in trials))
    yield compare_rates("`gzip` on the same files, against xargs", count, *seconds, None)


def crowd(workspace: Workspace) -> Iterator[Figure]:
    """Plain commands with 256 workers, against 4."""
    count, workers = workspace.size(5000, 20), workspace.size(256, 8)
    lines = numbered(PLAIN, count)
    with started(workspace, workers=workers) as many, started(workspace) as few:
        seconds = medians(workspace.few_rounds, many.trial(lines), few.trial(lines))
    yield compare_rates(f"Plain commands with {workers} workers, against {WORKERS}", count, *seconds, at_least(0.7))


def peers(workspace: Workspace) -> Iterator[Figure]:
    """Plain commands, against each other tool that is installed."""
    count, installed = workspace.size(3000, 5), [peer for peer in PEERS if peer.installed]
    for peer in installed:
        peer.prove(workspace)

    def scaled(peer: Peer) -> float:
        tasks = workspace.size(peer.tasks, 5)
        return peer.runner(workspace.directory(), "/bin/true", numbered("{}", tasks)) * count / tasks

    with started(workspace) as pool:
        trials = [partial(scaled, peer) for peer in installed]
        ours, *others = medians(workspace.few_rounds, pool.trial(numbered(PLAIN, count)), *trials)
    for peer, theirs in zip(installed, others, strict=True):
        yield compare_rates(f"Plain commands, against {peer.name} {peer.version()}", count, ours, theirs, None)


def _printing(pool: Pool, lines: bytes, output: bytes) -> Trial:
    def trial() -> float:
        first = pool.counts().total() + 1
        seconds = pool.work_through(lines)
        expect(pool.run("logs", f"{first}-{pool.counts().total()}"), output, "the output of the tasks")
        return seconds

    return trial


def _compressing(trial: Trial, directory: Path, count: int) -> float:
    seconds, made = trial(), list(directory.glob("*.gz"))
    expect(len(made), count, "compressed files")
    for path in made:
        path.unlink()
    return seconds


def _library_sources() -> Iterator[Path]:
    return (
        path
        for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
        if "workspace-packages" not in path.parts
    )
