"""Each user's latest submission."""

from ptaskd.store.schema.migration import Migration

MIGRATION = Migration()
