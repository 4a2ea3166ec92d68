#!/usr/bin/env bash
# Usage: oldest.sh TOOLCHAIN_FOLDER CRATE_FOLDER FEATURES
# The oldest Rust that the crates declare accepts them in a user's new crate, which has no lock file
# and so gets today's version of each dependency.
set -euo pipefail
toolchain="$1" crate="$2" features="$3"
export PATH="$toolchain/bin:$PATH"
unset RUSTC RUSTUP_TOOLCHAIN

declared="$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$crate/../Cargo.toml")"
if [[ "$(rustc --version)" != "rustc $declared."* ]]; then
  echo "the crates declare Rust $declared, but env/msrv.yml gave $(rustc --version)" >&2
  exit 1
fi

scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
mkdir "$scratch/src"
cp "$(dirname "$0")/new_crate.rs" "$scratch/src/main.rs"

# check FEATURES. DOCS_RS keeps meshmuon-sys from building libmuon.
check() {
  cat >"$scratch/Cargo.toml" <<TOML
[package]
name = "new-crate"
edition = "2021"

[profile.dev]
debug = false
incremental = false

[dependencies]
meshmuon = { path = "$crate", features = [$(sed -E 's/[^,]+/"&"/g' <<<"$1")] }
TOML
  echo "Features: ${1:-none}"
  DOCS_RS=1 cargo check --quiet --manifest-path "$scratch/Cargo.toml"
}

check ""
check "$features"
