#!/bin/sh
# Usage: run_clang_tidy.sh BUILD_FOLDER TOOLS_FOLDER JOBS
# Lints every C file of the build and, given CUDA's headers, the CUDA and C++ files.
set -u
build=$1 tools=$2 jobs=$3
failed=0

# Usage: tidy FILES ARGUMENTS...
tidy() {
  files=$1
  shift
  printf '%s\n' $files | xargs -P "$jobs" -I FILE "$tools/clang-tidy" --quiet FILE "$@" || failed=1
}

package_folder() {
  "$tools/python" -c "import importlib.util as u; s = u.find_spec('$1'); \
print(*(s.submodule_search_locations if s else ()))"
}

built=$(sed -n 's/^ *"file": "\(.*\.c\)",\{0,1\}$/\1/p' "$build/compile_commands.json" | sort -u)
tidy "$built src/cuda/left_out.c" -p "$build" --extra-arg=-fno-caret-diagnostics
tidy tests/install/consumer/main.c -- -std=c11 -Iinclude -fno-caret-diagnostics

cuda=$(cat "$build/tests/cuda_root.txt")
if [ -z "$cuda" ]; then
  echo "clang-tidy: this build has no CUDA, so the code that needs its headers is not checked."
  exit $failed
fi
cxx="-std=c++17 -Iinclude -Isrc -isystem $cuda/include -fno-caret-diagnostics"
cu="$cxx -xcuda --cuda-gpu-arch=sm_90a --cuda-path=$cuda -nocudalib -isystem $cuda/include/cccl
  -Wno-unknown-cuda-version"

# That check takes any two asm statements for the same. bf16 has no code that f16 lacks, and f64
# shares f32's functions.
grep -Ev '=(bf16|f64)$' "$build/kernels/images.txt" | while read -r source defines; do
  echo "$source" --checks=-bugprone-branch-clone -- $cu --cuda-device-only $defines
done | xargs -P "$jobs" -L 1 "$tools/clang-tidy" --quiet || failed=1
# The model of a GPU, with the smallest of its kernels.
tidy tests/gpu_model/image.cpp --checks=-bugprone-branch-clone -- -Itests/gpu_model/stand_ins $cxx \
  -isystem "$cuda/include/cccl" -DMODEL_ARCH=900 -DMODEL_SOURCE='"kernels/moe/sort.cu"' \
  -DCOVEY_KERNELS=COVEY_KERNELS_moe_sort
torch="$cxx -isystem $(package_folder torch)/include"
tidy "bench/peers/*.cpp" -- $torch
tidy "examples/extension/*.cpp" -- $torch -DUSE_CUDA

# Clang asks for the SDK's version, and CUTLASS for nvcc's.
host="$cu --cuda-host-only -Xclang -target-sdk-version=12.9"
tidy "examples/*.cu bench/suites/host_program/*.cu" -- $host
cutlass=$(package_folder cutlass_library)
tidy "bench/peers/*.cu" -- $host -isystem "$cutlass/source/include" \
  -D__CUDACC_VER_MAJOR__=13 -D__CUDACC_VER_MINOR__=0
exit $failed
