#!/usr/bin/env bash
# Usage: ./dev test [CTEST ARGS]
# Installs the tools, builds, and runs every suite, then ./dev sanitize (or, with -R NAME, some).
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

use_all_environments
if in_ci; then require_all=ON; else require_all=OFF; fi
configure dev -DMUON_REQUIRE_ALL="$require_all"
build dev

status=0
run_tests dev "$@" || status=$?
report_skipped
if (($# == 0)); then "$ROOT/dev" sanitize || status=$?; fi
exit "$status"
