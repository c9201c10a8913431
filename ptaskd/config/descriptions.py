"""What each key of `schema.py` means, in Markdown. `scripts/reference.py` makes the reference of settings from it.

Commands and workers have no use for this module, and so it stands apart from the parsers.
"""

from typing import NamedTuple

AT_ONCE, FOR_NEW_TASKS, NEVER = "yes", "for new tasks", "no"


class Description(NamedTuple):
    type: str
    default: str
    """A TOML value in backticks, or words."""
    meaning: str
    reload: str = AT_ONCE
    """When `ptaskd reload` applies a change."""


POOL = {
    "workers": Description(
        "integer",
        "the number of usable CPUs",
        "How many tasks run at once. `ptaskd scale` overrides it, until you change the key and reload, or stop the "
        "pool and start it again. `restart` keeps the scale.",
    ),
    "shell": Description(
        "program",
        "bash, or else /bin/sh",
        "The shell that runs each line, as `SHELL -c LINE`. If you set it, every line goes through it, even one that "
        "needs no shell.",
    ),
    "python": Description(
        "path",
        "ptaskd's own",
        'The interpreter that runs the function of `call`, such as `".venv/bin/python"`. It must be Python 3.11 or '
        "later, and need not have ptaskd installed.",
    ),
    "max_calls": Description(
        "integer",
        "no limit",
        "The Python process that runs the function of `call` is replaced after this many calls. That bounds a "
        "memory leak.",
    ),
    "grace": Description(
        "duration",
        '`"10s"`',
        "How long a task has to exit after the signal TERM, before it gets KILL. It holds for `ptaskd stop`, "
        "`ptaskd cancel` and timeouts. `ptaskd stop --grace` overrides it.",
    ),
    "max_output": Description(
        "size",
        '`"64M"`',
        "How much is kept of an attempt's stdout, and of its stderr. Of longer output, half of this is kept from "
        "the beginning and half from the end, with a note between them. 0 keeps only the note.",
    ),
    "keep": Description(
        "duration", "for ever", "A task that succeeded is deleted, with its output, this long after it ended."
    ),
    "keep_failed": Description(
        "duration",
        "for ever",
        "A task that failed or was cancelled is deleted, with its output, this long after it ended.",
    ),
    "max_disk": Description(
        "size",
        "no limit",
        "The oldest tasks that have ended are deleted, with their output, to keep the store and the output under "
        "this size. It must be at least 1M.",
    ),
    "log_format": Description(
        '`"text"` or `"json"`', '`"text"`', 'The format of the pool\'s own log. With `"json"`, each line is an object.'
    ),
    "on_finish": Description(
        "shell line",
        "none",
        "A command that runs at least once for every task that ends. It gets the task's JSON on stdin.",
    ),
    "max_load": Description("number", "no limit", "No task starts while the one-minute load average is above this."),
    "min_free_memory": Description("size", "no limit", "No task starts while less memory than this is available."),
    "store": Description(
        "URL",
        "SQLite, in .ptaskd/tasks.db",
        "A `postgresql://` URL. The pools of several hosts share their tasks if they name the same database.",
        NEVER,
    ),
    "host": Description("text", "the hostname", "This pool's name among the hosts that share a database.", NEVER),
    "lease": Description(
        "duration",
        '`"30s"`',
        "How long a host that has gone silent keeps its tasks, before other hosts may run them. It must be at "
        "least 1s.",
    ),
}

QUEUE = {
    "fifo": Description(
        "path",
        "NAME.fifo, or queue.fifo for the default queue",
        "The FIFO (named pipe) from which the queue reads lines.",
        NEVER,
    ),
    "handler": Description(
        "command",
        "none",
        "Each line is data for this command, and is not run itself. The line replaces `{}` in the command, or else "
        "becomes its last argument.",
        FOR_NEW_TASKS,
    ),
    "call": Description(
        '`"MODULE:FUNCTION"`',
        "none",
        "Each line is data for this Python function. A queue cannot have both `call` and `handler`.",
        FOR_NEW_TASKS,
    ),
    "require_newline": Description(
        "boolean", "`false`", "If a writer's last line has no newline, the line is rejected instead of run."
    ),
    "fifo_mode": Description(
        "octal mode, quoted", '`"0600"`', 'The permissions of the FIFO. `"0620"` lets its group write lines.'
    ),
    "fifo_group": Description("name or number", "unchanged", "The group that owns the FIFO."),
    "allow_shared_shell": Description(
        "boolean",
        "`false`",
        "Lets the FIFO's group write shell commands, which then run as the pool's user. Without it, only a queue "
        "with a `handler` or a `call` can be shared.",
    ),
    "limit": Description("integer", "no limit", "The most tasks of this queue that run at once."),
    "rate": Description(
        "rate", "no limit", "The most tasks of this queue that start in a given time. The starts are evenly spaced."
    ),
}

RESOURCE = {
    "amount": Description("integer", "none", "How many units there are, if they are all alike."),
    "items": Description("list of text", "none", 'The names of the units, if each has one, such as `["0", "1"]`.'),
    "share": Description("integer", "`1`", "How many tasks may hold one of the `items` at once."),
    "env": Description(
        "variable's name",
        "none",
        "An environment variable that tells a task which items it holds, or what amount. It is empty for a task "
        "that asked for none.",
    ),
}

SCHEDULE = {
    "command": Description(
        "shell line, or list of words",
        "required",
        "What each task runs. In a queue with a `handler` or a `call`, it is the line of data.",
    ),
    "cron": Description("cron expression", "none", 'The times at which a task is added, such as `"30 2 * * *"`.'),
    "every": Description(
        "duration", "none", 'The time from one task to the next, such as `"15m"`. It must be at least 100ms.'
    ),
    "timezone": Description(
        "text", "the machine's", 'The time zone in which `cron` is read, such as `"Europe/Berlin"`.'
    ),
    "overlap": Description(
        "boolean", "`false`", "Adds a task even while the schedule's last task is still queued or running."
    ),
    "catch_up": Description(
        "boolean", "`true`", "If times were missed while no pool ran, adds one task for them at the next start."
    ),
}

TASK_OPTIONS = {
    "name": ("text", "none"),
    "queue": ("text", '`"default"`'),
    "priority": ("integer", "`0`"),
    "after": ("id or text, or a list of them", "none"),
    "after_any": ("id or text, or a list of them", "none"),
    "delay": ("duration", "none"),
    "at": ("time", "none"),
    "timeout": ("duration", "no limit"),
    "retries": ("integer", "`0`"),
    "retry_delay": ("duration", '`"1s"`'),
    "unique": ("text", "none"),
    "needs": ("table, such as `{ gpu = 1 }`", "none"),
    "env": ('table, such as `{ LANG = "C" }`', "none"),
    "clean_env": ("boolean", "`false`"),
    "cwd": ("path", "the submitter's directory, or else the pool's"),
    "on_interrupt": ('`"requeue"` or `"fail"`', '`"requeue"`'),
    "ok_exit": ("list of integers", "`[0]`"),
    "params": ("table, such as `{ seed = 1 }`", "none"),
    "max_memory": ("size", "no limit"),
    "max_cpus": ("number", "no limit"),
    "nice": ("integer", "the pool's"),
    "idle_timeout": ("duration", "no limit"),
    "tty": ("boolean", "`false`"),
    "on_finish": ("shell line", "none"),
}
"""The type and the default of each task option as a key. Its meaning is its help, in `model/options.py`."""
