"""Reports: given tasks and figures, these return text. A task's own text is never markup."""
