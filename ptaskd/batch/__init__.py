"""A batch: a pool that runs a finite input in the foreground.

The calling process is the foreground. It feeds tasks from a source into the store, and prints what the store
then says about them. A forked supervisor runs the same workers as a daemon does. However the foreground ends,
the supervisor outlives it long enough to end the tasks and clean up. Start reading at run.py.
"""

from ptaskd.batch.options import Result, RunOptions
from ptaskd.batch.run import run

__all__ = ["Result", "RunOptions", "run"]
