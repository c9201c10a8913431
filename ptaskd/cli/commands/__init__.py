"""Each command is in the module of its name, which is imported only when that command runs."""
