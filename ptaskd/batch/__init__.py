"""A batch: a pool that runs a finite input in the foreground.

The calling process is the foreground. It feeds tasks from a source into the store, and prints what the store
then says about them. A forked supervisor runs the same workers as a daemon does. However the foreground ends,
the supervisor outlives it long enough to end the tasks and clean up. Start reading at run.py.

An Executor's private pool is a batch with another foreground, in private_pool.py.
"""
