"""The script that a callee begins with: the process that calls Python functions for a worker.

It checks the interpreter, and loads the package `runtime` from source. So it imports nothing of ptaskd, and keeps to
syntax that old versions of Python can parse.

A worker sends this script and the package through the descriptor 4, with the arguments `ptaskd-call` for `--call`, or
`ptaskd-call VERSION` for an Executor. Workers of the first release run the file by its path, with no argument.
"""

import marshal
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec

_PACKAGE = "_ptaskd_runtime"
_OLDEST = (3, 11)
_REPLIES = 6
_CANNOT_RUN = 126
_MARSHAL_VERSION = 4


def read_sources(directory: str) -> "dict[str, bytes]":
    """The modules of `runtime`, by name. `directory` is the one that has this file."""
    sources = {}
    for file_name in os.listdir(os.path.join(directory, "runtime")):
        name, extension = os.path.splitext(file_name)
        if extension == ".py" and name.isidentifier():
            with open(os.path.join(directory, "runtime", file_name), "rb") as file:
                sources[name] = file.read()
    return sources


class SourceImporter:
    """Finds and loads the modules of the package."""

    def __init__(self, sources: "dict[str, bytes]") -> None:
        self._sources = {_PACKAGE + "." + name: source for name, source in sources.items()}
        self._sources[_PACKAGE] = sources["__init__"]

    def find_spec(self, name: str, _path: object, _target: object = None) -> object:
        if name not in self._sources:
            return None
        return ModuleSpec(name, self, is_package=name == _PACKAGE)  # type: ignore[arg-type]

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        name = vars(module)["__name__"]
        exec(compile(self._sources[name], "<" + name + ">", "exec"), vars(module))


def problem_with_version(wanted: "str | None") -> "str | None":
    found = ".".join(map(str, sys.version_info[:2]))
    this = sys.executable + " is Python " + found
    if wanted not in (None, found):
        return this + " here, but the call was made by Python " + str(wanted) + "; install that version at that path"
    if sys.version_info < _OLDEST:
        return this + ", but ptaskd needs 3.11 or later; name a newer one in the setting 'python'"
    return None


def refuse(problem: str) -> None:
    """Answer the first request without reading it, and exit. `runtime.server` describes the reply."""
    os.write(_REPLIES, marshal.dumps((_CANNOT_RUN, problem, None, None, False, False, None), _MARSHAL_VERSION))
    sys.exit(_CANNOT_RUN)


def main(sources: "dict[str, bytes]") -> None:
    version = sys.argv[2] if len(sys.argv) > 2 else None
    problem = problem_with_version(version)
    if problem:
        refuse(problem)
    importer = SourceImporter(sources)
    sys.meta_path.insert(0, importer)  # type: ignore[arg-type]
    try:
        server = import_module(_PACKAGE + ".server")
        if version:
            runner = import_module(_PACKAGE + ".functions").FunctionRunner()
        else:
            runner = import_module(_PACKAGE + ".targets").TargetRunner()
    except ImportError as error:
        refuse(sys.executable + " lacks a part of the standard library (" + str(error) + "); use a whole build")
    sys.meta_path.remove(importer)  # type: ignore[arg-type]
    server.main(runner, is_first_release=len(sys.argv) == 1)


if __name__ == "__main__":
    main(read_sources(os.path.dirname(__file__)))
