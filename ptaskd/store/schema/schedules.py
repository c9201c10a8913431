"""When each schedule last gave a task."""

from ptaskd.store.schema.migration import Migration

MIGRATION = Migration()
