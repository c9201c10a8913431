"""The supervisor: the process that keeps the workers alive, and owns the timers."""
