#!/bin/sh
# Installs ptaskd into .venv, and has a pool hash the files below a directory: by default, this checkout's source.
set -eu
here=$(cd "$(dirname "$0")/.." && pwd)
files=$(cd "${1:-$here/ptaskd}" && pwd)
[ -x "$here/.venv/bin/pip" ] || python3 -m venv "$here/.venv"
[ -x "$here/.venv/bin/ptaskd" ] || "$here/.venv/bin/pip" install --quiet --disable-pip-version-check -e "$here"
PATH=$here/.venv/bin:$PATH
unset PTASKD_DIR

pool=$(mktemp -d)
trap 'ptaskd -C "$pool" stop 2>/dev/null; rm -rf "$pool"' EXIT
trap 'exit 130' INT TERM
cd "$pool"

show() {
    printf '\n$ %s\n' "$1"
    eval "$1"
}

show "ptaskd start -n 3 --handler 'sha256sum --'"
show 'find "$files" -type f >> queue.fifo'
show 'ptaskd wait'
show 'ptaskd list 1-3'
show 'ptaskd logs 1-3'
show 'ptaskd status'
show 'ptaskd stop'
