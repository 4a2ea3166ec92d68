#!/usr/bin/env bash
# Usage: ./dev format [PATH...]
# Rewrites C, C++, Python and Rust files in the project's format.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"
# shellcheck source=tools/dev/lib/sources.sh
source "$ROOT/tools/dev/lib/sources.sh"

collect_sources "$@"
use_environments main clang rust

if ((${#C_FILES[@]})); then "$(clang_tool clang-format)" -i "${C_FILES[@]}"; fi
if ((${#PYTHON_FILES[@]})); then
  ruff check --quiet --select I --fix "${PYTHON_FILES[@]}"
  ruff format --quiet "${PYTHON_FILES[@]}"
fi
if ((${#RUST_FILES[@]})); then rustfmt --edition 2021 "${RUST_FILES[@]}"; fi
report_skipped
