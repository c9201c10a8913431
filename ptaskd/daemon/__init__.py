"""A pool in the background, or under systemd: start, status, reload and stop."""
