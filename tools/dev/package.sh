#!/usr/bin/env bash
# Usage: ./dev package [--check]
# Makes the SDK archive, the wheel, the sdist and the crates in dist/; --check then installs and uses each.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

[[ "$*" == "" || "$*" == --check ]] || die "package: its only option is --check"
use_environments main cuda rust
if [[ "$*" == --check ]]; then use_environments julia; fi
for tool in cpack doxygen python3 cargo; do
  has "$tool" || die "package: this needs $tool, or micromamba, mamba or conda to install it"
done

# dist/ is replaced only once everything has been made.
folder="$(build_folder package)"
made="$folder/dist"
configure package
rm -rf "$made"
mkdir "$made"

say "making the SDK archive"
build package all muon_docs
(cd "$folder" && cpack -B cpack && mv cpack/*.tar.gz "$made")

say "making the source distribution and the wheel"
cd "$ROOT"
python3 -c 'import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])' "$made"
# From a folder as deep as the archive's, ccache has the library's objects already.
CCACHE_BASEDIR="${CCACHE_BASEDIR:-$ROOT}" CMAKE_BUILD_PARALLEL_LEVEL="$(job_count)" \
  python3 -m pip wheel --quiet --no-deps --no-build-isolation --wheel-dir "$made" \
  -Cbuild-dir=build/package-wheel -Ccmake.define.MUON_RELOCATABLE=ON .

say "making the crates"
bindings/rust/package.sh "$made"

mkdir -p dist
rm -f dist/meshmuon-*
mv "$made"/* dist
report_skipped
ls -1 dist/*

if [[ "$*" == --check ]]; then
  MUON_DIST="$ROOT/dist" exec python3 -m pytest tests/sdk --verbose --durations=5
fi
