#!/usr/bin/env bash
# Usage: ./dev python [--preset NAME] [PYTHON ARGS]
# Builds the Python package in build/NAME (default: dev), and runs Python with it.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

preset=dev
if [[ "${1:-}" == --preset ]]; then
  preset="${2:?--preset needs a name from CMakePresets.json}"
  shift 2
fi

use_all_environments
folder="$(build_folder "$preset")"
if [[ ! -d "$folder/python" ]]; then configure "$preset" -DMUON_BUILD_PYTHON=ON; fi
# The program's output is left to itself, unless the build fails.
say "building the package in ${folder#"$ROOT"/}"
if ! build "$preset" muon_python >"$folder/python.log" 2>&1; then
  cat "$folder/python.log" >&2
  die "could not build the Python package"
fi
report_skipped

export PYTHONPATH="$folder/python${PYTHONPATH:+:$PYTHONPATH}"
exec python3 "$@"
