"""The tables of format 1. They are released, and never change."""

from ptaskd.store.schema.migration import Migration

_TABLES = """
CREATE TABLE meta (name {text} PRIMARY KEY, value {text} NOT NULL);

CREATE TABLE tasks (
    id {integer} PRIMARY KEY,
    state {text} NOT NULL,
    queue {text} NOT NULL,
    lane {text} NOT NULL,                      -- the queue, then the names of the resources that it needs
    needs {text},
    priority {integer} NOT NULL,
    name {text},
    unique_key {text},
    unmet {integer} NOT NULL,                  -- how many of its parents are open
    has_dependents {integer} NOT NULL DEFAULT 0,
    cancel_requested {integer} NOT NULL DEFAULT 0,
    attempts {integer} NOT NULL DEFAULT 0,
    failures {integer} NOT NULL DEFAULT 0,
    crashes {integer} NOT NULL DEFAULT 0,
    ending {integer} NOT NULL DEFAULT 0,       -- rises with each transaction that ends tasks; 0 while open
    submitted_at {real} NOT NULL,
    due_at {real},                             -- set while it waits for a time
    ready_at {real},                           -- when it last became ready, if not at submitted_at
    started_at {real},
    finished_at {real},
    host {text},                               -- from here to `error`: the latest attempt
    worker {integer},
    token {text},
    grants {text},
    exit_code {integer},
    signal {integer},
    reason {text},
    error {text},
    environment {integer},
    kind {text} NOT NULL,
    options {text} NOT NULL,                   -- JSON: handler or call, cwd, env, timeout and retries
    command {bytes} NOT NULL
);
CREATE INDEX ready ON tasks ({lead}lane, priority DESC, id) WHERE state = 'queued' AND unmet = 0 AND due_at IS NULL;
CREATE INDEX ready_by_needs ON tasks ({lead}lane, needs, priority DESC, id)
    WHERE state = 'queued' AND unmet = 0 AND due_at IS NULL AND needs IS NOT NULL;
CREATE INDEX delayed ON tasks ({lead}due_at) WHERE state = 'queued' AND due_at IS NOT NULL;
-- In this order the latest success, the running tasks and the next queued one are neighbours, and share a page.
CREATE INDEX by_state ON tasks (state DESC, ending, id);
CREATE INDEX by_name ON tasks (name, state, id) WHERE name IS NOT NULL;
CREATE INDEX by_environment ON tasks (environment) WHERE environment IS NOT NULL;
CREATE UNIQUE INDEX by_key ON tasks (unique_key) WHERE unique_key IS NOT NULL AND state IN ('queued', 'running');

CREATE TABLE attempts (                        -- those that have ended
    task {integer} NOT NULL,
    number {integer} NOT NULL,
    host {text} NOT NULL,
    worker {integer} NOT NULL,
    token {text} NOT NULL,
    started_at {real} NOT NULL,
    finished_at {real} NOT NULL,
    reason {text},
    error {text},
    exit_code {integer},
    signal {integer},
    cpu_time {real},
    peak_memory {integer},
    stdout {bytes},                            -- output that is in no file, or an excerpt for other hosts
    stderr {bytes},
    PRIMARY KEY (task, number)
);

CREATE TABLE edges (
    parent {integer} NOT NULL,
    child {integer} NOT NULL,
    needs_success {integer} NOT NULL,
    PRIMARY KEY (parent, child)
) {clustered};
CREATE INDEX by_child ON edges (child, parent);

CREATE TABLE environments (digest {integer} PRIMARY KEY, content {bytes} NOT NULL);

CREATE TABLE queues (
    name {text} PRIMARY KEY,
    runner {text} NOT NULL DEFAULT '{{}}',
    paused {integer} NOT NULL DEFAULT 0,
    most_running {integer},
    spacing {real},
    last_start {real}
) {clustered};

CREATE TABLE counters (
    queue {text} NOT NULL,
    name {text} NOT NULL,
    value {integer} NOT NULL,
    PRIMARY KEY (queue, name)
) {clustered};

CREATE TABLE cursors (stream {text} PRIMARY KEY, position {integer} NOT NULL) {clustered};

CREATE TABLE outbox (
    task {integer} NOT NULL,
    ending {integer} NOT NULL,
    due_at {real} NOT NULL,
    tries {integer} NOT NULL DEFAULT 0,
    host {text},                               -- set while a host runs the hook
    payload {text} NOT NULL,
    PRIMARY KEY (task, ending)
);
CREATE INDEX outbox_due ON outbox (due_at, task);

CREATE TABLE hosts (
    name {text} PRIMARY KEY,
    pool {text} NOT NULL,                      -- tells apart two pools that take one name
    workers {integer} NOT NULL,
    resources {text} NOT NULL,
    lease {real} NOT NULL,
    seen_at {real}                             -- null once the pool has stopped, or its lease has ended
)
"""

MIGRATION = Migration(_TABLES)
