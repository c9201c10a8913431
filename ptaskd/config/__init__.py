"""A pool's settings, their schema, and the paths of its files."""
