#!/bin/sh
# Makes .venv if there is none, installs ptaskd into it, and runs the tests. Arguments go to pytest.
#
#   scripts/test.sh --quick                           runs a small part of the tests
#   scripts/test.sh --all                             adds the tests that take too long for CI
#   PYTHON=/opt/conda/bin/python scripts/test.sh      tests on that Python, in an environment of its own below .venv
set -eu
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
cd "$(dirname "$0")/.."
venv=.venv
if [ -n "${PYTHON:-}" ]; then
    venv=.venv/for-$({ echo "$python"; "$python" -VV; } | cksum | cut -d ' ' -f 1)
fi
[ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
"$venv/bin/pip" install --quiet --disable-pip-version-check -e '.[test]'
"$venv/bin/python" -m compileall -q ptaskd  # the tests run the command thousands of times
"$venv/bin/python" -VV
exec "$venv/bin/python" -m pytest -q --dist worksteal -n "$(($(nproc) < 4 ? 4 : $(nproc) > 8 ? 8 : $(nproc)))" "$@"
