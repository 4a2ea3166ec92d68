#!/usr/bin/env bash
# Usage: ./dev docs
# Builds the C reference and the manual as a site, in build/docs/html.
# shellcheck source=tools/dev/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/lib/common.sh"

(($# == 0)) || die "docs: it takes no arguments"
use_environments main
if ! has doxygen || ! has python3; then die "docs: this needs Doxygen and Python"; fi
configure docs
build docs muon_docs
say "open $(build_folder docs)/html/index.html"
