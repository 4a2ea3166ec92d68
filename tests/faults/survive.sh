#!/usr/bin/env bash
# Usage: survive.sh LAUNCHER RANKS PROGRAM ARGS...
# Runs a job in which a rank is killed, and passes if the two survivors write "passed" to a file.
# A launcher ends the whole job when it sees a death, so each rank runs under a shell that outlives it.
set -euo pipefail

if [[ "$1" == --rank ]]; then
  "${@:2}" || true
  for _ in {1..600}; do
    (($(wc -l <"$MUON_TEST_VERDICTS") < 2)) || break
    sleep 0.1
  done
  exit
fi

MUON_TEST_VERDICTS="$(mktemp)"
export MUON_TEST_VERDICTS
trap 'rm -f "$MUON_TEST_VERDICTS"' EXIT

"$1" -n "$2" "$0" --rank "${@:3}" || true
cat "$MUON_TEST_VERDICTS"
[[ "$(grep -c passed "$MUON_TEST_VERDICTS")" == 2 ]]
