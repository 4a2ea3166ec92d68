# shellcheck shell=bash
# What every command starts with: strict mode, the project's paths, messages, and the
# libraries that install and build.
set -euo pipefail

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)"

say() { printf 'dev: %s\n' "$*" >&2; }

die() {
  say "$*"
  exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

in_ci() { [[ "${CI:-}" == true ]]; }

# absolute PATH: relative paths are taken from the project's root, wherever ./dev was started.
absolute() {
  if [[ "$1" == /* ]]; then echo "$1"; else echo "$ROOT/$1"; fi
}

job_count() { echo "${MUON_JOBS:-$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)}"; }

SKIPPED=()

# skip WHAT WHY: records a missing component for report_skipped. In CI it is a failure.
skip() {
  if in_ci; then die "$1 is required when CI=true, but $2"; fi
  SKIPPED+=("$1: $2")
}

report_skipped() {
  local entry
  for entry in ${SKIPPED[@]+"${SKIPPED[@]}"}; do say "skipped $entry"; done
}

# shellcheck source=tools/dev/lib/environments.sh
source "$ROOT/tools/dev/lib/environments.sh"
# shellcheck source=tools/dev/lib/apt.sh
source "$ROOT/tools/dev/lib/apt.sh"
# shellcheck source=tools/dev/lib/cmake.sh
source "$ROOT/tools/dev/lib/cmake.sh"
