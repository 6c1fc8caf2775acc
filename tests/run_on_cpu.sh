#!/bin/sh
# Usage: run_on_cpu.sh BUILD_FOLDER PYTHON [PYTEST_ARGUMENTS...]
# Runs the tests that reach a CPU kernel on every instruction set that this machine has, side by
# side, from a built tree wherever it now lies.
set -u
build=$(cd "$1" && pwd) || exit
python=$2
shift 2
names=$(cat "$build/tests/backend_tests.txt") || {
  echo "The tests are not built: run 'make build' first."
  exit 1
}
export COVEY_BUILD_DIR="$build" PYTHONPATH="$build/python"
# The first f32 set runs under the name of the first bf16 one, which has the same f32 kernels.
kernels=$("$python" -c 'import covey, torch
print(covey.kernels("cpu", torch.bfloat16)[0], *covey.kernels("cpu", torch.float32)[1:])') || exit

run_tests() {
  # The first set is the default, on which CTest runs these programs.
  [ -n "${AFTER_CTEST-}" ] && [ "$COVEY_CPU_KERNEL" = "${kernels%% *}" ] && names=
  for name in $names; do
    # A forced kernel does not depend on the default one, and CTest has run each.
    case $name in
    random | ragged_random | quantized_random | attention_random) options="--kernel auto" ;;
    *) options= ;;
    esac
    output=$("$build/tests/test_$name" --backend cpu $options 2>&1) || {
      printf '== test_%s\n%s\n' "$name" "$output"
      echo "$COVEY_CPU_KERNEL: test_$name" >>"$logs/failed"
    }
  done
  # The binding is the same for every set, so later ones run only the tests of values.
  files="tests/python/*/test_*results.py tests/python/core/test_range.py
    tests/python/gemm/test_precision.py tests/python/attention/test_attention_scores.py"
  [ "$COVEY_CPU_KERNEL" = "${kernels%% *}" ] && files=tests/python
  "$python" -m pytest -q -m "not gpu" -p no:cacheprovider $files "$@" ||
    echo "$COVEY_CPU_KERNEL: pytest" >>"$logs/failed"
}

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
echo "Testing on $kernels"
for kernel in $kernels; do
  (export COVEY_CPU_KERNEL="$kernel" && run_tests "$@") >"$logs/$kernel" 2>&1 &
done
wait
for kernel in $kernels; do
  echo "== $kernel"
  cat "$logs/$kernel"
done

if [ -e "$logs/failed" ]; then
  echo "FAILED:"
  cat "$logs/failed"
  exit 1
fi
echo "All CPU tests passed on $kernels."
