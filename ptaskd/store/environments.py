"""The environments of those who submitted tasks. Each is stored once, and tasks refer to it by a digest."""

from collections.abc import Iterable

from ptaskd.store.transaction import Transaction


def add(transaction: Transaction, content: bytes) -> int:
    """Returns its digest."""
    from hashlib import blake2b

    digest = int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)
    transaction.run("INSERT INTO environments VALUES (?, ?) ON CONFLICT DO NOTHING", digest, content)
    return digest


def forget_unused(transaction: Transaction, digests: Iterable[int | None]) -> None:
    """Delete those of the stored environments that no task has any more."""
    transaction.run_many(
        "DELETE FROM environments WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM tasks WHERE environment = ?)",
        [(digest, digest) for digest in digests if digest is not None],
    )
