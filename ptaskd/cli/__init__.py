"""The command line. It parses arguments, calls the layers below, and prints text. The commands are in commands/."""
