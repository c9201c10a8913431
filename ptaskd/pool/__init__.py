"""A pool at work: a supervisor, and the workers that it forks and keeps alive."""
