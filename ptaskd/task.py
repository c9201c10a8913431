"""The module that pickles made by the first release name for these classes."""

from ptaskd.model.task import Attempt, Logs, Reason, State, Task

__all__ = ["Attempt", "Logs", "Reason", "State", "Task"]
