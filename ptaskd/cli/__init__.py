"""The command line: arguments in, text and an exit code out. Each file holds the commands of one job."""
