#!/bin/sh
# Runs the Python tests on an extension that is already built, with other releases of torch and
# transformers.
# Usage: tests/python/run_with_torch.sh BUILD VENV [TORCH [TRANSFORMERS]]
# VENV is made if need be. The last two are pip's requirements, such as torch==2.16.0; the default
# is the newest. INSTALLER may name a command to use in place of pip.
set -eu
build=$(cd "${1:?name the build folder}" && pwd)
venv=${2:?name a folder for the virtual environment}
tests=$(dirname "$0")

[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
VIRTUAL_ENV=$venv ${INSTALLER:-"$venv/bin/python" -m pip} install \
  --quiet --disable-pip-version-check --upgrade \
  "${3:-torch}" accelerate compressed-tensors huggingface_hub hypothesis numpy peft \
  pytest pytest-xdist safetensors "${4:-transformers<6}"
export PYTHONPATH="$build/python"
"$venv/bin/python" -c 'import covey; covey.show_config()'
exec "$venv/bin/python" -m pytest -q -n "$(nproc)" --dist loadfile "$tests"
