"""With this directory on PYTHONPATH, each process of ptaskd gets the probes and the sabotages of the chaos run."""

import os
import sys

if "ptaskd-call" not in sys.orig_argv:  # the process that makes an Executor's calls does not import ptaskd
    from chaosrun import probes

    probes.install()
    if names := os.environ["PTASKD_SABOTAGE"].split():
        from chaosrun import sabotage

        sabotage.apply(names)
