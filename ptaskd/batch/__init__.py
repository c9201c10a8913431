"""A batch: a pool on a finite input, in the foreground."""
