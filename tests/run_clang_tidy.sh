#!/bin/sh
# Usage: run_clang_tidy.sh BUILD_FOLDER TOOLS_FOLDER JOBS
# Lints every C file of the build and, given CUDA's headers, the kernels and the benchmark's peers.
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

built=$(sed -n 's/^ *"file": "\(.*\.c\)",\{0,1\}$/\1/p' "$build/compile_commands.json")
tidy "$built src/cuda/left_out.c" -p "$build" --extra-arg=-fno-caret-diagnostics

cuda=$(cat "$build/tests/cuda_root.txt")
if [ -z "$cuda" ]; then
  echo "clang-tidy: this build has no CUDA, so the code that needs its headers is not checked."
  exit $failed
fi
cxx="-std=c++17 -Iinclude -Isrc -isystem $cuda/include -fno-caret-diagnostics"
cu="$cxx -xcuda --cuda-gpu-arch=sm_90a --cuda-path=$cuda -nocudalib -isystem $cuda/include/cccl
  -Wno-unknown-cuda-version"

# That check takes any two asm statements for the same.
tidy "src/kernels/*.cu" --checks=-bugprone-branch-clone -- $cu --cuda-device-only
tidy "bench/peers/*.cpp" -- $cxx -isystem "$(package_folder torch)/include"

# The peers' own code runs on the host. CUTLASS asks for nvcc's version, and clang for the SDK's.
cutlass=$(package_folder cutlass_library)
tidy "bench/peers/*.cu" -- $cu --cuda-host-only -isystem "$cutlass/source/include" \
  -D__CUDACC_VER_MAJOR__=13 -D__CUDACC_VER_MINOR__=0 -Xclang -target-sdk-version=12.9
exit $failed
