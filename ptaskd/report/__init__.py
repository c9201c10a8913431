"""Reports turn tasks and statistics into text. They never treat a task's own text as markup."""
