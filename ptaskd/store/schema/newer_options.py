"""Options that the first release does not know: it must not drop them, nor the event for a task's own hook."""

from ptaskd.store.schema.migration import Guard, Migration, Trigger

_KEEP_NEWER_OPTIONS = Guard(  # see `stored_options`
    "keep_newer_options",
    "UPDATE OF options ON tasks",
    """substr(OLD.options, 2, 7) = '"newer"' AND substr(NEW.options, 2, 7) <> '"newer"'""",
    "a task has options that this release of ptaskd would lose; edit it with a newer release",
)

_TABLES = """
CREATE TABLE task_outbox (                     -- like `outbox`, for `--on-finish`. The first release never reads it.
    task {integer} NOT NULL,
    ending {integer} NOT NULL,
    due_at {real} NOT NULL,
    tries {integer} NOT NULL DEFAULT 0,
    host {text},
    PRIMARY KEY (task, ending)
);
CREATE INDEX task_outbox_due ON task_outbox (due_at, task);

CREATE TABLE ended_tasks AS                    -- the task of each event as it ended, whatever becomes of it later
    SELECT * FROM tasks WHERE FALSE;
CREATE UNIQUE INDEX ended_by_id ON ended_tasks (id, ending);
CREATE INDEX ended_by_environment ON ended_tasks (environment) WHERE environment IS NOT NULL
"""
# The options of such a task end in `"has_hook": true}`, which no text of a user can imitate.
_ENDS_WITH_HOOK = """WHEN (NEW.ending > 0 AND substr(NEW.options, length(NEW.options) - 16) = '"has_hook": true}')"""
_ADD_EVENT = (
    "DELETE FROM task_outbox WHERE task = NEW.id AND ending = NEW.ending",
    "DELETE FROM ended_tasks WHERE id = NEW.id AND ending = NEW.ending",
    "INSERT INTO task_outbox (task, ending, due_at) VALUES (NEW.id, NEW.ending, NEW.finished_at)",
    "INSERT INTO ended_tasks SELECT * FROM tasks WHERE id = NEW.id",
)
_KEEP_ENVIRONMENT = """INSERT INTO environments SELECT OLD.digest, OLD.content
                       WHERE EXISTS (SELECT 1 FROM ended_tasks WHERE environment = OLD.digest)"""
_RELEASE_EVENTS = "UPDATE task_outbox SET host = NULL, due_at = 0 WHERE host = NEW.name"

MIGRATION = Migration(
    _TABLES,
    (
        Trigger("task_ends", "UPDATE OF ending ON tasks", "; ".join(_ADD_EVENT), _ENDS_WITH_HOOK),
        Trigger("environment_goes", "DELETE ON environments", _KEEP_ENVIRONMENT),
        Trigger("hook_host_joins", "INSERT ON hosts", _RELEASE_EVENTS),
        Trigger("hook_host_rejoins", "UPDATE OF resources ON hosts", _RELEASE_EVENTS),
    ),
    guards=(_KEEP_NEWER_OPTIONS,),
)
