"""Schedules: what each host says of them, and how far each has got."""

from ptaskd.store.schema.migration import Migration

_TABLES = """
CREATE TABLE schedule_definitions (
    name {text} NOT NULL,
    host {text} NOT NULL,                      -- empty in a store that is not shared, whose host may be renamed
    written {text} NOT NULL,                   -- the table in that host's settings, only for comparing
    cron {text},
    every {real},
    timezone {text},                           -- for `cron`: the one that is written, or else that host's own
    overlap {integer} NOT NULL,
    catch_up {integer} NOT NULL,
    kind {text} NOT NULL,                      -- these three are the draft of its task
    command {bytes} NOT NULL,
    options {text} NOT NULL,
    PRIMARY KEY (name, host)
);
CREATE TABLE schedules (
    name {text} PRIMARY KEY,
    host {text} NOT NULL,                      -- whose definition is in force
    since {real} NOT NULL,                     -- when it got its present times, from which `every` counts
    handled_until {real} NOT NULL,             -- each time up to this one has had its task, or was skipped
    last_time {real},                          -- the latest time that gave a task
    last_task {integer}                        -- it may have been pruned, and no id is used twice
)
"""

MIGRATION = Migration(_TABLES)
