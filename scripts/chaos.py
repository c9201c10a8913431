#!/usr/bin/env python3
"""Feed real pools while killing, freezing, stopping and reloading them; then check what the tasks wrote.

The seed fixes the tasks and the order of the faults. Where each fault lands is up to the kernel.
Exits 1 if a promise was broken, and then keeps its directory.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from chaosrun import faults
from chaosrun.run import Run
from chaosrun.sabotage import SABOTAGES

SHOWN_OF_A_KIND = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=4000)
    parser.add_argument("--kills", type=int, default=40, help="how many of the faults are a kill -9 in a pool")
    parser.add_argument("--postgres", action="store_true", help="three pools on a PostgreSQL server of its own")
    parser.add_argument("--only", nargs="+", metavar="FAULT", choices=faults.FAULTS, help="of: %(choices)s")
    parser.add_argument("--sabotage", nargs="+", default=[], metavar="HOW", choices=SABOTAGES, help="of: %(choices)s")
    parser.add_argument(
        "--least-reserved", type=int, default=50, metavar="PERCENT", help="fail if fewer of the attempts were reserved"
    )
    arguments = parser.parse_args()
    try:
        arguments.plan = faults.plan(arguments.seed, arguments.kills, arguments.postgres, arguments.only)
    except ValueError as error:
        parser.error(str(error))
    return arguments


def main() -> int:
    arguments, began = parse_arguments(), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` leaves no pool behind
    root = Path(tempfile.mkdtemp(prefix="ptaskd-chaos-"))
    with Run(root, arguments.seed, arguments.postgres, arguments.sabotage, arguments.least_reserved / 100) as run:
        violations = run.perform(arguments.tasks, arguments.plan)
    print("faults:", ", ".join(f"{count} {name}" for name, count in sorted(run.done.items())))
    print(", ".join(f"{count:,} {name}" for name, count in run.stats.items()), f"in {time.monotonic() - began:.0f} s")
    kinds = Counter(violation.kind for violation in violations)
    for kind, count in kinds.items():
        print(f"VIOLATION {kind}: {count}")
        for violation in [each for each in violations if each.kind == kind][:SHOWN_OF_A_KIND]:
            print(f"    {violation.detail}")
    if violations:
        print(f"{len(violations)} violations; the evidence is in {root}")
    else:
        print("0 violations")
    if not violations:
        shutil.rmtree(root)
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
