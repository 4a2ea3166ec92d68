#!/usr/bin/env bash
# Usage: new_crate.sh SOURCE_FOLDER BUILD_FOLDER
# A new crate outside the checkout takes a step with libmuon from each of its sources: the bundled
# one, through the git URL; then pkg-config and loading at run time, through the packaged crates.
set -euo pipefail
source_folder="$1" build_folder="$2"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
unset MUON_LIB_DIR MUON_LIBRARY MUON_STATIC LD_LIBRARY_PATH PKG_CONFIG_PATH
export CARGO_TARGET_DIR="$scratch/target" PKG_CONFIG_LIBDIR="$scratch/none"
program="$CARGO_TARGET_DIR/debug/new-crate"

fail() {
  echo "$1" >&2
  exit 1
}
links_libmuon() { [[ "$(readelf --dynamic "$program")" == *libmuon.so* ]]; }

# The working tree becomes a repository of its own, so that uncommitted changes are tested too.
git init --quiet --bare "$scratch/meshmuon.git"
snapshot() { git -C "$source_folder" --git-dir="$scratch/meshmuon.git" --work-tree=. "$@"; }
snapshot add --all -- CMakeLists.txt bindings/rust cmake docs/rust.md include kernels src
snapshot -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false \
  commit --quiet --no-verify --message "Snapshot"

# Cargo keeps a clone of each git URL for good, so this run has a home of its own.
usual_home="${CARGO_HOME:-$HOME/.cargo}"
export CARGO_HOME="$scratch/home"
mkdir -p "$CARGO_HOME" "$usual_home/registry" "$scratch/new-crate/src"
for shared in registry config.toml .package-cache; do
  if [[ -e "$usual_home/$shared" ]]; then ln -s "$usual_home/$shared" "$CARGO_HOME/"; fi
done

cd "$scratch/new-crate"
cp "$source_folder/tests/rust/new_crate.rs" src/main.rs
depend_on() {
  cat >Cargo.toml <<TOML
[package]
name = "new-crate"
edition = "2021"

[profile.dev]
debug = false

[dependencies]
$1
TOML
}

# Unoptimised, it compiles quickly, and no inlining hides two classes of the same name.
echo "The bundled source"
depend_on "meshmuon = { git = 'file://$scratch/meshmuon.git' }"
MUON_CMAKE_ARGS="-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_COMPILER_LAUNCHER=" cargo build --quiet
if links_libmuon; then fail "the bundled library was not linked statically"; fi
"$program"

echo "The packaged crates hold the whole source"
cp -a "$CARGO_HOME"/git/checkouts/meshmuon-*/* "$scratch/checkout"
"$scratch/checkout/bindings/rust/package.sh" "$scratch/crates"
for name in meshmuon meshmuon-sys; do
  mkdir "$scratch/$name"
  tar -xf "$scratch/crates/$name"-[0-9]*.crate --strip-components=1 --directory "$scratch/$name"
done
diff --recursive "$scratch/checkout/bindings/rust/meshmuon-sys/native" "$scratch/meshmuon-sys/native"
depend_on "meshmuon = { path = '../meshmuon' }
[patch.crates-io]
meshmuon-sys = { path = '../meshmuon-sys' }"

echo "An installed library, through pkg-config"
cmake --install "$build_folder" --prefix "$scratch/prefix" --component sdk >/dev/null
library="$(find "$scratch/prefix" -name libmuon.so.1)"
PKG_CONFIG_LIBDIR="$(dirname "$library")/pkgconfig" cargo build --quiet
links_libmuon || fail "the installed library was not used"
LD_LIBRARY_PATH="$(dirname "$library")" "$program"

echo "Loading at run time"
cargo build --quiet --features meshmuon/dynamic
if links_libmuon; then fail "the library was linked"; fi
MUON_LIBRARY="$library" "$program"
message="$(MUON_LIBRARY="$scratch/absent.so" "$program" 2>&1)" && fail "no library, but no error"
[[ "$message" == *Unavailable*absent.so*MUON_LIBRARY* ]] || fail "an unclear error: $message"
