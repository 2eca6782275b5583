#!/usr/bin/env bash
# Builds the C++ tests with a sanitizer, and runs a command in its environment, by default those tests:
#   sanitize.sh asan | tsan [COMMAND]...
# asan is AddressSanitizer with UndefinedBehaviorSanitizer, and builds the fuzzers too.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
jobs=${JOBS:-$(nproc)}

case ${1:-} in
  asan) options=(-DINGOT_SANITIZE=address,undefined -DINGOT_FUZZ=ON) ;;
  tsan) options=(-DINGOT_SANITIZE=thread) ;;
  *) echo "usage: $0 asan | tsan [COMMAND]..." >&2 && exit 2 ;;
esac
[[ ! -x .venv/bin/python ]] || options+=(-DPython_EXECUTABLE="$PWD/.venv/bin/python")
build=build-$1
shift

# Clang 18 is the first whose sanitizers start under any setting of the kernel's address randomisation.
clang=${CLANG:-$(command -v clang++-19 || command -v clang++)} || {
  echo "This needs Clang 18 or later. On Debian 12: apt-get install clang-19 libclang-rt-19-dev lld-19" >&2 && exit 1
}
if "$clang" -fuse-ld=lld -Wl,--version >/dev/null 2>&1; then
  options+=(-DCMAKE_EXE_LINKER_FLAGS=-fuse-ld=lld)
fi
make_tests() {
  cmake -S . -B "$build" -G Ninja --log-level=WARNING -DCMAKE_CXX_COMPILER="$clang" -DCMAKE_BUILD_TYPE=None \
    -DINGOT_PYTHON=OFF -DINGOT_TESTS=ON -DINGOT_PRECOMPILE=ON -DINGOT_UNITY=ON "${options[@]}" "$@" &&
    ninja -C "$build" -j "$jobs" -k 0 cpp_tests | tee "$build/build.log"
}
# Two files of one folder may use the same private name. That is no fault, but that folder must then be compiled apart.
apart=$(sed -n 's/^INGOT_APART:STRING=//p' "$build/CMakeCache.txt" 2>/dev/null || true)
until make_tests -DINGOT_APART="$apart"; do
  failed=$(sed -nE -e 's|^FAILED: .*/(\w+)\.dir/Unity/unity_0_cxx.*|\1|p' \
    -e 's|^FAILED: .*/Unity/unity_(\w+)_cxx.*|\1|p' "$build/build.log" | paste -sd ';')
  [[ -n $failed && $apart != *";$failed" ]] || exit 1
  apart+=";$failed"
done

symbolizer=$(command -v llvm-symbolizer-19 || command -v llvm-symbolizer || command -v addr2line)
common="external_symbolizer_path=$symbolizer:allocator_may_return_null=1"
# Without optimisation, watching for use after return costs an allocation at every call.
quick=malloc_context_size=8:quarantine_size_mb=32:detect_stack_use_after_return=0
export ASAN_OPTIONS=$common:$quick:${ASAN_OPTIONS:-}
export UBSAN_OPTIONS=$common:print_stacktrace=1:${UBSAN_OPTIONS:-}
export TSAN_OPTIONS=$common:halt_on_error=1:${TSAN_OPTIONS:-}

(($#)) || set -- ctest --test-dir "$build" -j "$jobs" --output-on-failure --no-tests=error
# Fixed addresses make a fuzzer's run repeatable, and let an older Clang's sanitizers start.
if setarch -R true 2>/dev/null; then
  set -- setarch -R "$@"
fi
exec "$@"
