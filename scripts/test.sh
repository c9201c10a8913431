#!/bin/sh
# Makes .venv if there is none, installs ptaskd into it, and runs the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
.venv/bin/pip install --quiet --disable-pip-version-check -e '.[test]'
.venv/bin/python -m compileall -q ptaskd  # the tests run the command thousands of times
exec .venv/bin/python -m pytest -q -n "$(($(nproc) < 4 ? 4 : $(nproc) > 8 ? 8 : $(nproc)))" "$@"
