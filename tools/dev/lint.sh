#!/usr/bin/env bash
# Usage: ./dev lint [PATH...]
# Runs every linter on the project, or on the files and folders named.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"
# shellcheck source=tools/dev/lib/sources.sh
source "$ROOT/tools/dev/lib/sources.sh"

declare -A RUNNING=()

# check NAME COMMAND...: starts a linter. They run side by side, since most use one core.
check() {
  local name="$1" start=$SECONDS
  shift
  (
    trap - INT # A background job would otherwise ignore Ctrl-C.
    "$@" && say "$name: clean ($((SECONDS - start)) s)"
  ) &
  RUNNING["$name"]=$!
}

# Only once, so that no linter reads the build's files while they are rewritten.
configure_once() {
  if [[ -z "${CONFIGURED:-}" ]]; then configure dev; fi
  CONFIGURED=1
}

require() {
  has "$1" && return 0
  skip "$1" "it is not installed"
  return 1
}

lint_shell() {
  if require shellcheck; then check shellcheck shellcheck --external-sources "${SHELL_FILES[@]}"; fi
}

lint_python() {
  local file sources=()
  if require ruff; then
    check "ruff format" ruff format --quiet --diff "${PYTHON_FILES[@]}"
    check "ruff check" ruff check --quiet "${PYTHON_FILES[@]}"
  fi
  for file in "${PYTHON_FILES[@]}"; do
    [[ "/$file" == */tests/* ]] || sources+=("$file")
  done
  if ((${#sources[@]})) && require mypy; then check mypy mypy --no-error-summary "${sources[@]}"; fi
}

lint_rust() {
  if require rustfmt; then check rustfmt rustfmt --edition 2021 --check "${RUST_FILES[@]}"; fi
  if require cargo-clippy; then
    configure_once
    check clippy build dev rust_clippy
  fi
}

lint_c() {
  local format tidy
  format="$(clang_tool clang-format)"
  tidy="$(clang_tool clang-tidy)"
  if require "$format"; then check clang-format "$format" --dry-run --Werror "${C_FILES[@]}"; fi
  if require "$tidy" && require python3; then
    configure_once
    check clang-tidy python3 tools/dev/tidy.py --clang-tidy "$tidy" --jobs "$(job_count)" \
      --build "$(build_folder dev)" "${C_FILES[@]}"
  fi
}

collect_sources "$@"
use_all_environments

if ((${#SHELL_FILES[@]})); then lint_shell; fi
if ((${#PYTHON_FILES[@]})); then lint_python; fi
if ((${#RUST_FILES[@]})); then lint_rust; fi
if ((${#C_FILES[@]})); then lint_c; fi

failed=()
for name in "${!RUNNING[@]}"; do
  wait "${RUNNING[$name]}" || failed+=("$name")
done
report_skipped
((${#failed[@]} == 0)) || die "failed: ${failed[*]} (./dev format mends the format)"
