#!/usr/bin/env bash
# Usage: ./dev bench-links [--row NAME] [--rate BYTES_PER_SECOND]
# Times DDP and HSDP steps on slow links beside the modelled time. Its MPI row needs iproute2.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

"$ROOT/dev" build --preset release muon_mpi_plugin >&2
cd "$ROOT" && exec ./dev python --preset release -m tools.bench.links "$@"
