"""The C library. Its functions return -1 where those of `os` raise, and an exception costs as much as a whole call."""

import ctypes

libc = ctypes.CDLL(None)
libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p

C_STDOUT = ctypes.c_void_p.in_dll(libc, "stdout")
