#!/usr/bin/env bash
# Usage: ./dev test [--quick] [CTEST ARGS]
# Installs the tools, builds, and runs every suite, then ./dev sanitize; --quick runs only the core suites.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

status=0
if [[ "${1:-}" == --quick ]]; then
  use_environments quick/core
  configure quick
  build quick muon_quick_tests
  MUON_TEST_QUICK=1 run_tests quick --label-regex quick "${@:2}" || status=$?
  report_skipped
else
  use_all_environments
  if in_ci; then require_all=ON; else require_all=OFF; fi
  configure dev -DMUON_REQUIRE_ALL="$require_all"
  build dev
  run_tests dev "$@" || status=$?
  report_skipped
  if (($# == 0)); then "$ROOT/dev" sanitize || status=$?; fi
fi
exit "$status"
