"""A pool imports nothing of ptaskd after its start, so an upgrade cannot mix two releases in one process."""

import ast
import json
import subprocess
import sys
from pathlib import Path

LOADED_AT_THE_START = """
import json, sys
import ptaskd.daemon.successor, ptaskd.store.postgres, ptaskd.store.sqlite
from ptaskd.config.settings import Launch
from ptaskd.config.paths import Paths
from ptaskd.pool.late_imports import preload

preload(Launch().settings(Paths(".")))
print(json.dumps({name: module.__file__ for name, module in sys.modules.items() if name.startswith("ptaskd.")}))
"""
ONLY_FOR_COMMANDS = {"ptaskd.store.obstacles"}


def imports_in_functions(path):
    for function in ast.walk(ast.parse(Path(path).read_bytes())):
        for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module == "ptaskd":
                yield from (f"ptaskd.{each.name}" for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def test_late_imports_are_preloaded():
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", LOADED_AT_THE_START]))
    late = {name for path in loaded.values() for name in imports_in_functions(path) if name.startswith("ptaskd.")}
    assert late - loaded.keys() == ONLY_FOR_COMMANDS
