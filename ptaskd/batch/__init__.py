"""A batch: a pool on a finite input, in the foreground.

The calling process is the front: it feeds tasks from a source into the store, and prints what the store
then says of them. A forked keeper supervises the same workers as in a daemon, and outlives the front
just long enough to end the tasks and clean up, however the front goes.
"""

from ptaskd.batch.options import Result, RunOptions
from ptaskd.batch.run import run

__all__ = ["Result", "RunOptions", "run"]
