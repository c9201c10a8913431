"""The messages between an Executor and its private pool. They pass through one socket that keeps them whole.

A message is a kind, which is one byte, and a body. The pool's foreground and all of its workers share their end, and
only the foreground reads from it. So what a call has printed is in the socket before its result is in the store.
"""

import struct

DESCRIPTOR = 3
"""The number of the pool's end in its processes."""
LONGEST_BODY = 1 << 16

# To the Executor
READY = b"r"
"""The body is the pool's directory."""
REFUSED = b"u"
"""The pool has not started, because of a mistake in its arguments. The body says which."""
FAILED = b"e"
"""The pool runs no more calls. The body says why."""
DONE = b"x"
"""The pool has cleaned up, and its last process is about to exit."""
OUTPUT = {"stdout": b"1", "stderr": b"2"}
"""The body is what a call has printed, and then the WRITER."""
WRITER = struct.Struct("i")
"""The PID of a worker."""
LONGEST_MESSAGE = 1 + LONGEST_BODY + WRITER.size

# To the pool. If the socket closes instead, the running calls are ended.
RELEASE = b"d"
"""The body is an array of the ids of tasks that the Executor has no more use for."""
ID_TYPE = "q"
FINISH = b"f"
"""Let the running calls finish, and exit."""
