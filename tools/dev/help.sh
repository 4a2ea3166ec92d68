#!/usr/bin/env bash
# Usage: ./dev help
# Lists the commands.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

# A command describes itself on its second and third lines.
for script in "$ROOT"/tools/dev/*.sh; do
  sed -n -e '2s/^# Usage: //p' -e '3s/^# /    /p' "$script"
done
echo
echo "docs/contributing.md has the details."
