#!/usr/bin/env bash
# Usage: clippy.sh CARGO_ARGUMENT...
# `cargo clippy` would check every dependency afresh, which for candle takes minutes. Building with
# clippy's driver gives the same findings from the dependencies that the tests have compiled.
set -euo pipefail
RUSTC_WORKSPACE_WRAPPER="$(command -v clippy-driver)"
export RUSTC_WORKSPACE_WRAPPER
status=0
findings="$(
  cargo build --quiet --all-targets "$@" 2>&1 &&
    cargo build --quiet --package meshmuon --features dynamic 2>&1
)" || status=$?
[[ -z "$findings" ]] || echo "$findings" >&2
[[ "$status" == 0 && -z "$findings" ]]
