#!/usr/bin/env bash
# Usage: ./dev build [--preset NAME] [-DOPTION=VALUE...] [TARGET...]
# Builds everything, or the targets named, in build/NAME (default: dev).
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

preset=dev
options=()
targets=()
while (($#)); do
  case "$1" in
    --preset)
      preset="${2:?--preset needs a name from CMakePresets.json}"
      shift
      ;;
    -D*) options+=("$1") ;;
    -*) die "build: unknown option '$1'" ;;
    *) targets+=("$1") ;;
  esac
  shift
done

use_all_environments
# The build tool configures again by itself when a CMake file changes.
if ((${#options[@]})) || [[ ! -f "$(build_folder "$preset")/cmake_install.cmake" ]]; then
  configure "$preset" ${options[@]+"${options[@]}"}
fi
build "$preset" ${targets[@]+"${targets[@]}"}
report_skipped
