"""With this directory on PYTHONPATH, each Python process gets the probes and the sabotages of the chaos run."""

import os

from chaosrun import probes

probes.install()
if names := os.environ["PTASKD_SABOTAGE"].split():
    from chaosrun import sabotage

    sabotage.apply(names)
