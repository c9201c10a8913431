"""Writing the packaged systemd units, with the command that runs this installation."""

import os
import re
import stat
import sys
from pathlib import Path

from ptaskd.errors import PtaskdError, UsageError
from ptaskd.system.files import write_file

_PACKAGE = Path(__file__).resolve().parent.parent


def unit_directory(scope: str) -> Path:
    if scope == "system":
        return Path("/etc/systemd/system")
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user")


def install(scope: str, directory: Path, force: bool) -> list[Path]:
    """Returns the files that it wrote. Without `force` it writes none if one of them would replace another."""
    wanted = {directory / source.name: _with_our_command(source.read_bytes()) for source in _sources(scope)}
    changed = {path: unit for path, unit in wanted.items() if not path.is_file() or path.read_bytes() != unit}
    if not force and (taken := [str(path) for path in changed if os.path.lexists(path)]):
        raise PtaskdError(f"this would replace {' and '.join(taken)}; nothing was written, and --force allows it")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, unit in changed.items():
            write_file(str(path), unit)
            path.chmod(0o644)
    except PermissionError:
        raise PtaskdError(f"you may not write to {directory}; run this as root, or use --user or --dir") from None
    return list(changed)


def closed_to_others() -> Path | None:
    """A directory whose mode keeps other users from running this installation, if there is one."""
    for needed in (Path(_command()[0]), Path(sys.executable), _PACKAGE):
        for directory in (*reversed(needed.parents), *reversed(needed.resolve().parents)):
            if not directory.stat().st_mode & stat.S_IXOTH:
                return directory
    return None


def _sources(scope: str) -> list[Path]:
    """A wheel has the units inside the package, and a checkout has them beside it."""
    packaged = _PACKAGE / "systemd"
    return sorted(((packaged if packaged.is_dir() else _PACKAGE.parent / "systemd") / scope).iterdir())


def _command() -> list[str]:
    """Links stay unresolved: the one in PATH outlasts an upgrade, and a virtual environment depends on its own."""
    if Path(sys.argv[0]).name == "__main__.py":
        return [sys.executable, "-P", "-m", "ptaskd"]
    return [os.path.abspath(sys.argv[0])]


def _with_our_command(unit: bytes) -> bytes:
    program, *arguments = _command()
    if not program.isprintable() or set(program) & set("\"'\\"):
        raise UsageError(f"systemd cannot run {program}; install ptaskd under a path with no quote or backslash")
    program = program.replace("%", "%%")
    command = os.fsencode(" ".join([f'"{program}"' if " " in program else program, *arguments]))
    return re.sub(rb"(?m)^(Exec\w+=)ptaskd\b", lambda match: match[1] + command, unit)
