"""`ptaskd.Executor`: calls of Python functions as tasks. Start reading at `executor.py`, and then `loop.py`."""
