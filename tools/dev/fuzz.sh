#!/usr/bin/env bash
# Usage: ./dev fuzz [SECONDS] [LIBFUZZER ARGS]
# Fuzzes the C API under AddressSanitizer and UBSan, for ten minutes by default.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

seconds="${1:-600}"
[[ "$seconds" =~ ^[0-9]+$ ]] || die "fuzz: '$seconds' is not a number of seconds"
use_environments main clang
has clang++ || die "fuzz: libFuzzer needs clang++"
configure fuzz
build fuzz api_fuzzer

# The corpus grows from run to run, and an input that fails is written beside it.
folder="$(build_folder fuzz)"
mkdir -p "$folder/corpus"
exec "$folder/bin/api_fuzzer" "$folder/corpus" -artifact_prefix="$folder/" \
  -max_total_time="$seconds" -max_len=1024 -len_control=0 -timeout=120 -print_final_stats=1 "${@:2}"
