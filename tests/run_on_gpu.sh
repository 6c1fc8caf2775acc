#!/bin/sh
# Usage: run_on_gpu.sh BUILD_FOLDER PYTHON
# Runs every GPU test of a built tree, wherever that tree now lies. A skip is a failure.
set -u
build=$(cd "$1" && pwd) || exit
python=$2
names=$(cat "$build/tests/cuda_tests.txt") || {
  echo "The tests are not built: run 'make build' first."
  exit 1
}
export COVEY_REQUIRE_GPU=1 PYTHONPATH="$build/python"

# Python spends much of its time importing and the C tests checking, so they share the GPU.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
"$python" -m pytest -q -m gpu -p no:cacheprovider >"$log" 2>&1 &
pytest=$!

failed=
for name in $names; do
  echo "== test_$name"
  "$build/tests/test_$name" --backend cuda || failed="$failed test_$name"
done
echo "== demo"
"$build/examples/demo" || failed="$failed demo"
echo "== pytest"
wait $pytest || failed="$failed pytest"
cat "$log"
if tail -n 1 "$log" | grep -q skipped; then failed="$failed (pytest skipped a test)"; fi

if [ -n "$failed" ]; then
  echo "FAILED:$failed"
  exit 1
fi
echo "All GPU tests passed."
