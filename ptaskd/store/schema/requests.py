"""What users have asked of running attempts."""

from ptaskd.store.schema.migration import Migration

MIGRATION = Migration()
