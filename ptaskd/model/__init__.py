"""Plain data and pure functions: tasks, their options, and scheduling decisions."""
