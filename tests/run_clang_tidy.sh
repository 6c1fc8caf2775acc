#!/bin/sh
# Usage: run_clang_tidy.sh BUILD_FOLDER TOOLS_FOLDER JOBS
set -eu
build=$1 tools=$2 jobs=$3

"$tools/python" "$tools/run-clang-tidy.py" -clang-tidy-binary "$tools/clang-tidy" \
  -p "$build" -j "$jobs" -quiet -hide-progress '\.c$'
