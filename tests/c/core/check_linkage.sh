#!/bin/sh
# Usage: check_linkage.sh covey.h libcovey.so libcovey.a
set -eu
header=$1 shared=$2 static=$3
fail() {
  echo "FAIL $*"
  exit 1
}

declared=$(sed -n 's/^COVEY_API .*[ *]\(covey_[a-z_0-9]*\)(.*/\1/p' "$header" | sort)
exported=$(nm -D --defined-only "$shared" | awk '{ print $3 }' | sort)
[ -n "$declared" ] || fail "found no declaration in $header"
[ "$declared" = "$exported" ] || fail "the header declares" $declared "but the library exports" $exported

# Hidden symbols still clash with a user's own in a static link.
foreign=$(nm --extern-only --defined-only "$static" | awk 'NF == 3 && $3 !~ /^covey_/ { print $3 }')
[ -z "$foreign" ] || fail "the static library defines" $foreign

for library in $(readelf -d "$shared" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p'); do
  case $library in
  libc.so* | libm.so* | libpthread.so* | libdl.so* | ld-linux*) ;;
  *) fail "the library needs $library to load" ;;
  esac
done

noisy=$(nm -D --undefined-only "$shared" | grep -E ' (__)?(abort|exit|assert_fail|f?printf|f?puts|perror)(_chk)?(@|$)' || true)
[ -z "$noisy" ] || fail "the library may print or abort:" $noisy
