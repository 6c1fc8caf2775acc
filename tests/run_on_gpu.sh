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
export COVEY_REQUIRE_GPU=1 COVEY_BUILD_DIR="$build" PYTHONPATH="$build/python"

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
for name in demo device_table; do
  echo "== $name"
  "$build/examples/$name" || failed="$failed $name"
done
echo "== pytest"
wait $pytest || failed="$failed pytest"
cat "$log"
if tail -n 1 "$log" | grep -q skipped; then failed="$failed (pytest skipped a test)"; fi

# It watches the GPU's free memory, so it runs alone.
echo "== test_endurance"
"$build/tests/test_endurance" --backend cuda || failed="$failed test_endurance"

if [ -n "$failed" ]; then
  echo "FAILED:$failed"
  exit 1
fi
echo "All GPU tests passed."
