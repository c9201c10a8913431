"""Keeps the first release from dropping options that it does not know."""

from ptaskd.store.schema.migration import Guard, Migration

_KEEP_NEWER_OPTIONS = Guard(  # see `stored_options`
    "keep_newer_options",
    "UPDATE OF options ON tasks",
    """substr(OLD.options, 2, 7) = '"newer"' AND substr(NEW.options, 2, 7) <> '"newer"'""",
    "a task has options that this release of ptaskd would lose; edit it with a newer release",
)

MIGRATION = Migration(guards=(_KEEP_NEWER_OPTIONS,))
