#!/bin/sh
# Usage: run_sanitizers.sh BUILD_FOLDER TOOLS_FOLDER JOBS
# Builds the C tests and the fuzzer with clang's sanitizers, beside a finished build, and runs them.
set -eu
build=$(realpath "$1") tools=$2 jobs=$3
source=$(realpath "$(dirname "$0")/..")

# Usage: compile NAME FLAGS CUDA TARGETS...
compile() {
  folder=$build-sanitizers/$1
  "$tools/cmake" -S "$source" -B "$folder" -G Ninja -DCMAKE_MAKE_PROGRAM="$tools/ninja" \
    -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=None -DCOVEY_BUILD_TESTS=ON \
    -DCMAKE_C_FLAGS="-O1 -gline-tables-only -include $source/tests/c/support/rolled_up.h $2" \
    -DCOVEY_CUDA="$3" -DCOVEY_FATBINS="$build/kernels"
  shift 3
  "$tools/cmake" --build "$folder" --parallel "$jobs" --target "$@"
}

run_tests() {
  "$tools/ctest" --test-dir "$folder" --output-on-failure --no-tests=error --parallel "$jobs" "$@"
}

cuda=OFF
[ -d "$build/kernels" ] && cuda=ON
# The fuzzer draws the edges of limits by itself, and tracing comparisons would slow every test.
compile address "-fsanitize=address,undefined,float-cast-overflow,fuzzer-no-link \
  -fno-sanitize-recover=all -fno-sanitize-coverage=trace-cmp,indirect-calls,stack-depth" \
  $cuda tests/all
export UBSAN_OPTIONS=print_stacktrace=1
run_tests --exclude-regex '_cuda|random|linkage|demo|device_table'
for tester in random ragged_random quantized_random attention_random experts_random lora_random; do
  echo "$folder/tests/test_$tester --backend cpu --memcheck"
done | xargs -P "$jobs" -L 1 env

compile thread -fsanitize=thread OFF test_cases test_refusals test_cpu_threads test_out_of_memory
# A forked child starts threads of its own.
export TSAN_OPTIONS="halt_on_error=1 die_after_fork=0"
run_tests --tests-regex '^(cases_cpu|refusals_cpu|cpu_threads|out_of_memory)$'
