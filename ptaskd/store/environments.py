"""The environments of those who submitted tasks. Each is stored once, and tasks refer to it by a digest."""

from ptaskd.store.transaction import Transaction


def add(transaction: Transaction, content: bytes) -> int:
    """Returns its digest."""
    from hashlib import blake2b

    digest = int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)
    transaction.run("INSERT INTO environments VALUES (?, ?) ON CONFLICT DO NOTHING", digest, content)
    return digest
