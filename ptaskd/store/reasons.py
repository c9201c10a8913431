"""Reasons that format 1 does not have.

The first release crashes on a reason that it does not know. So the `reason` columns say `signal` for an attempt that
was ended for its memory, and `newer_reasons` has the truth. Readers use the expressions here in place of the columns.
"""

from ptaskd.model.task import Reason
from ptaskd.store import schema
from ptaskd.store.transaction import Transaction


def of_task(transaction: Transaction) -> str:
    """SQL for the reason of a row of `tasks`."""
    return _expression(transaction, "tasks.reason", "tasks.id", "tasks.attempts")


def of_attempt(transaction: Transaction) -> str:
    """SQL for the reason of a row of `attempts`."""
    return _expression(transaction, "attempts.reason", "attempts.task", "attempts.number")


def _expression(transaction: Transaction, column: str, task: str, attempt: str) -> str:
    if not transaction.has_migration(schema.REQUESTS):
        return column
    newer = f"SELECT newer.reason FROM newer_reasons AS newer WHERE newer.task = {task} AND newer.attempt = {attempt}"
    return f"CASE WHEN {column} = '{Reason.SIGNAL}' THEN coalesce(({newer}), {column}) ELSE {column} END"
