"""The command line: arguments in, text and an exit code out. Each file holds a few related commands."""
