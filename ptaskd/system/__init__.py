"""Thin layers over the kernel and the C library."""
