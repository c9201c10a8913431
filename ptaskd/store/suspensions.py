"""Which running tasks are suspended. A worker says so with each of its answers, and `recording` keeps the table."""

from ptaskd.store import schema
from ptaskd.store.transaction import Transaction


def is_suspended(transaction: Transaction) -> str:
    """SQL for whether a row of `tasks` is suspended. It works on a store that is not migrated, too."""
    if not transaction.has_migration(schema.REQUESTS):
        return "FALSE"
    return f"""(tasks.{schema.STATE} = 'running' AND tasks.cancel_requested = 0 AND (SELECT 1 FROM suspensions
                WHERE suspensions.task = tasks.id AND suspensions.token = tasks.token) IS NOT NULL)"""
