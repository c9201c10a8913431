"""Execution: one attempt of one task, from its command to its outcome and its output."""
