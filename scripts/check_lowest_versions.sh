#!/usr/bin/env bash
# Installs the lowest version that pyproject.toml allows of each direct dependency, and runs the tests.
# Usage: scripts/check_lowest_versions.sh VENV_DIRECTORY [pytest arguments]
# On Linux, the lowest torch is a CUDA build of several GB.
set -euo pipefail
venv=$(realpath "${1:?Give a directory for the virtual environment.}")
cd "$(dirname "$0")/.."

python3 -m venv "$venv"
"$venv/bin/pip" install --quiet uv
"$venv/bin/uv" pip install --python "$venv" --resolution lowest-direct -r pyproject.toml --extra test
"$venv/bin/pip" install --quiet --no-deps -e .
"$venv/bin/pytest" "${@:2}"
