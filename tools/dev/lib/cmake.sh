# shellcheck shell=bash
# Configures, builds and tests the presets of CMakePresets.json, each in build/PRESET.

build_folder() { echo "$ROOT/build/$1"; }

# configure PRESET [CMAKE ARGS]: silent unless it fails; the output is kept in configure.log.
configure() {
  local preset="$1" folder arguments=()
  shift
  has cmake || die "CMake is not installed"
  folder="$(build_folder "$preset")"
  mkdir -p "$folder"
  if [[ ! -f "$folder/CMakeCache.txt" ]] && has ninja; then arguments+=(-G Ninja); fi
  if has ccache; then
    arguments+=(-DCMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER="$(command -v ccache)")
  else
    arguments+=(-DCMAKE_{C,CXX,CUDA}_COMPILER_LAUNCHER=)
  fi
  if ! cmake -S "$ROOT" --preset "$preset" "${arguments[@]}" "$@" \
    >"$folder/configure.log" 2>&1; then
    cat "$folder/configure.log" >&2
    die "could not configure the $preset preset"
  fi
}

# build PRESET [TARGET...]: builds the targets of a configured preset, or all of them.
build() {
  local folder
  folder="$(build_folder "$1")"
  shift
  # Relative paths let checkouts in different folders share ccache's entries.
  CCACHE_BASEDIR="${CCACHE_BASEDIR:-$ROOT}" \
    cmake --build "$folder" --parallel "$(job_count)" ${1+--target "$@"}
}

# run_tests PRESET [CTEST ARGS]
run_tests() {
  ctest --test-dir "$(build_folder "$1")" --output-on-failure --no-tests=error \
    --parallel "$(job_count)" "${@:2}"
}
