#!/usr/bin/env bash
# Usage: ./dev env
# Prints the exports that put every tool in your shell: eval "$(./dev env)".
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

use_all_environments
for name in ${EXPORTED[@]+"${EXPORTED[@]}"}; do
  printf 'export %s=%q\n' "$name" "${!name}"
done
report_skipped
