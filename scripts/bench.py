#!/usr/bin/env python3
"""Measures the ptaskd that is installed for this Python. `--help` lists the measures."""

from benchmark.main import main

if __name__ == "__main__":
    main()
