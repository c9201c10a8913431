"""Calls that are stored as an executor would store them, for tests in which no function has to run."""

from pathlib import Path

from stores import claim_next, value

from ptaskd.model.calls import Call, encode_command
from ptaskd.model.task import Draft, Kind, Outcome

LABEL = "train(0.1, seed=2)"
TABLES = ("payloads", "payload_uses", "blobs", "chunks", "call_values", "call_keys")


def drafts(store, *arguments, function=b"function", keys=None, **options):
    put = store.payloads.put
    options["function"] = {"python": "/bin/python", "version": "3.11", "setup": put([b"setup"]), "max_calls": None}
    named = [Call(put([function]), put([each[:9], b"", each[9:]]) if len(each) > 999 else each) for each in arguments]
    return [Draft(Kind.DATA, encode_command(LABEL, call), options, keys=keys) for call in named]


def submit(store, *arguments, **options):
    return store.enqueue.submit(drafts(store, *arguments, **options), durable=False)


def finish_next(store, result):
    claim = claim_next(store, 1)
    store.attempts.finish(claim, Outcome(exit_code=0, stdout=b"", stderr=b"", value=result))
    return claim


def leftovers(store):
    """The tables and files that hold anything of a call."""
    files = [path.name for path in Path(store._paths.payloads).rglob("*") if path.is_file()]
    return [table for table in TABLES if value(store, f"SELECT count(*) FROM {table}")] + files
