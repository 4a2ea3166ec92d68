#!/usr/bin/env bash
# Usage: package.sh OUTPUT_FOLDER
# Writes meshmuon-sys-VERSION.crate, which holds libmuon's source, and meshmuon-VERSION.crate there.
set -euo pipefail
if (($# != 1)); then
  echo "usage: package.sh OUTPUT_FOLDER" >&2
  exit 2
fi
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

# Cargo would verify meshmuon against a registry; the suite rust_new_crate builds both crates instead.
cargo package --quiet --allow-dirty --no-verify --exclude-lockfile --target-dir "$scratch" \
  --manifest-path "$(dirname "${BASH_SOURCE[0]}")/Cargo.toml" --package meshmuon-sys --package meshmuon
mkdir -p -- "$1"
cp -- "$scratch"/package/*.crate "$1"
