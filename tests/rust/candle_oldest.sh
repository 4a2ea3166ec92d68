#!/usr/bin/env bash
# Usage: candle_oldest.sh CARGO_ARGUMENT...
# Runs the candle tests with candle 0.11.0, where a step works on copies. It starts in bindings/rust,
# and MUON_LIB_DIR must be set.
set -euo pipefail
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT

# A copy of the workspace, so that the checkout's lock file keeps its versions.
mkdir "$scratch/bindings"
cp -a . "$scratch/bindings/rust"
ln -s "$(realpath ../..)"/{docs,tests} "$scratch"
cd "$scratch/bindings/rust"
cargo generate-lockfile --quiet
for crate in candle-nn candle-core; do cargo update --quiet "$crate" --precise 0.11.0; done
echo >meshmuon/tests/api/candle_in_place.rs
LD_LIBRARY_PATH="$MUON_LIB_DIR${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" cargo test "$@" --test api -- candle::
