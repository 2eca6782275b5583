#!/usr/bin/env bash
# Runs the fuzzers. Start it through `make fuzz` or `make sanitize`, which build them.
#   fuzz.sh quick                a fixed number of inputs from a fixed seed, starting from the kept packages
#   fuzz.sh SECONDS [FOLDER]...  that long for each, also from the packages in those folders and from earlier runs
# FUZZERS names some of them. An input that fails is left in build-asan/findings/.
set -euo pipefail
cd "$(dirname "$0")/.."
length=${1:?give quick or a number of seconds}
shift

declare -A quick_runs=([container]=1500 [plan]=600 [tile]=1500 [npy]=10000 [code_object]=3000 [http]=5000 [inference]=3000)
mkdir -p build-asan/findings
for target in ${FUZZERS:-container plan tile npy code_object http inference}; do
  export INGOT_FUZZ_TARGET=$target
  corpus=build-asan/corpus/$target
  options=(-max_total_time="$length")
  if [[ $length == quick ]]; then
    corpus+=-quick
    rm -rf "$corpus"
    options=(-seed=1 -runs="${quick_runs[$target]}" -reload=0)
  fi
  mkdir -p "$corpus"
  find tests/packages tests/arrays "$@" -type f \( -name '*.ingot' -o -name '*.npy' \) -size -200k |
    INGOT_FUZZ_SEEDS=$corpus build-asan/fuzzer 2>"$corpus.skipped"
  if ! build-asan/fuzzer "$corpus" "${options[@]}" -max_len=32768 -len_control=0 -timeout=120 -rss_limit_mb=4096 \
    -close_fd_mask=3 -print_funcs=0 -artifact_prefix="build-asan/findings/$target-" 2>"$corpus.log"; then
    tail -n 100 "$corpus.log"
    exit 1
  fi
  echo "$target: $(grep DONE "$corpus.log")"
done
