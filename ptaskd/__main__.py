"""`python -m ptaskd`."""

from ptaskd.cli.main import main

main()
