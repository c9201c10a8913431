"""What the end of a task means for its future: the results, or an exception."""

from typing import Any

from ptaskd.client.executor import pickling
from ptaskd.client.session import Session
from ptaskd.errors import NoSuchTask, PtaskdError, StoreAway, TaskFailed, describe
from ptaskd.model.task import Reason, State, Task, failure_cause
from ptaskd.store.calls import Ending


def read_outcome(session: Session, ending: Ending) -> list[Any] | BaseException:
    """Raises only if the store is away, so that it is worth trying again."""
    has_returned = ending.state == State.SUCCEEDED
    has_raised = ending.state == State.FAILED and ending.reason == Reason.EXCEPTION
    try:
        if (has_returned or has_raised) and (value := session.store.calls.open_value(ending)):
            with value:
                return pickling.load_results(value) if has_returned else pickling.load_exception(value)
        task = next(session.tasks([ending.task]), None)
    except StoreAway:
        raise
    except (OSError, EOFError, ValueError) as error:
        return PtaskdError(f"the result of task {ending.task} cannot be read: {describe(error)}; submit the call again")
    except Exception as error:
        return error
    return pruned(ending.task) if task is None else TaskFailed(_explain(task, ending), task)


def pruned(task: int) -> NoSuchTask:
    return NoSuchTask(f"task {task} was pruned before its result was read; submit the call again")


def _explain(task: Task, ending: Ending) -> str:
    call = f"task {task.id}, {task.command},"
    if ending.state == State.CANCELLED:
        return f"{call} was cancelled"
    if ending.state == State.SUCCEEDED:
        return f"{call} succeeded, but its result is gone; submit the call again"
    cause = failure_cause(task.reason or ending.reason, task.exit_code, task.signal)
    return f"{call} failed ({cause}): {task.error}" if task.error else f"{call} failed ({cause})"
