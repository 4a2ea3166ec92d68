# shellcheck shell=bash
# Installs the pinned environments of env/ and makes their tools visible.

DEV_HOME="$(absolute "${MUON_DEV_HOME:-.dev}")"

# The names of the variables that activation has set, for `./dev env`.
EXPORTED=()

set_variable() {
  export "$1=$2"
  [[ " ${EXPORTED[*]-} " == *" $1 "* ]] || EXPORTED+=("$1")
}

# add_path VARIABLE front|back FOLDER
add_path() {
  local old="${!1:-}"
  if [[ ":$old:" == *":$3:"* ]]; then
    set_variable "$1" "$old"
  elif [[ "$2" == front ]]; then
    set_variable "$1" "$3${old:+:$old}"
  else
    set_variable "$1" "${old:+$old:}$3"
  fi
}

find_installer() {
  local tool
  # A shell's `micromamba` and `conda` are often functions, which scripts don't inherit.
  for tool in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}"; do
    if [[ -n "$tool" ]] && command -v "$tool"; then return 0; fi
  done
  return 1
}

# An install ends by copying its source file into the environment, so that an interrupted one is
# redone and a finished one is redone only when the file changes.
is_current() { cmp -s "$ROOT/env/$2" "$DEV_HOME/$1/.installed-${2##*/}"; }
mark_current() { cp "$ROOT/env/$2" "$DEV_HOME/$1/.installed-${2##*/}"; }

needs_packages() { [[ -f "$ROOT/env/$1.yml" ]] && ! is_current "$1" "$1.yml"; }

needs_apt_packages() { [[ -f "$ROOT/env/$1.apt" ]] && ! is_current "$1" "$1.apt"; }

needs_requirements() {
  [[ -f "$ROOT/env/$1.requirements.txt" ]] && ! is_current "$1" "$1.requirements.txt"
}

install_packages() {
  local name="$1" prefix="$DEV_HOME/$1" installer
  installer="$(find_installer)"
  if [[ -e "$prefix" && ! -d "$prefix/conda-meta" ]] && ! rmdir "$prefix" 2>/dev/null; then
    say "$prefix exists and is not an environment: remove it, or set MUON_DEV_HOME"
    return 1
  fi
  say "installing the $name environment into $prefix"
  rm -rf "$prefix"
  "$installer" env create --quiet --yes --prefix "$prefix" --file "$ROOT/env/$name.yml" >&2 &&
    mark_current "$name" "$name.yml"
}

install_requirements() {
  local name="$1"
  say "installing the Python packages of the $name environment"
  "$DEV_HOME/$name/bin/python" -m pip install --quiet --no-deps \
    --root-user-action=ignore --requirement "$ROOT/env/$name.requirements.txt" >&2 &&
    mark_current "$name" "$name.requirements.txt"
}

# Several checkouts may share one MUON_DEV_HOME, hence the lock.
install_environment() (
  mkdir -p "$DEV_HOME" || return 1
  if has flock; then exec 9>"$DEV_HOME/.${1##*/}.lock" && flock 9; fi
  if needs_packages "$1"; then install_packages "$1" || return 1; fi
  if needs_apt_packages "$1"; then install_apt_packages "$1" || return 1; fi
  if needs_requirements "$1"; then install_requirements "$1" || return 1; fi
)

# Environments' own activation scripts are not run, and all but main go to the back of PATH: they
# would replace the system's compiler and linker, which are what the library is built with.
activate_environment() {
  local name="$1" prefix="$DEV_HOME/$1"
  set_variable "MUON_ENV_$(tr '[:lower:]' '[:upper:]' <<<"${name##*/}")" "$prefix"
  case "$name" in
    main | quick/core)
      add_path PATH front "$prefix/bin"
      add_path CMAKE_PREFIX_PATH back "$prefix"
      set_variable MPICH_CC "${CC:-cc}"
      set_variable MPICH_CXX "${CXX:-c++}"
      set_variable PYTHONNOUSERSITE 1
      ;;
    cuda)
      add_path PATH back "$prefix/bin"
      add_path CMAKE_PREFIX_PATH back "$prefix"
      set_variable CUDACXX "$prefix/bin/nvcc"
      set_variable CUDAToolkit_ROOT "$prefix"
      ;;
    openmpi) # Reached through MUON_ENV_OPENMPI alone, as its programs have MPICH's names.
      set_variable OMPI_CC "${CC:-cc}"
      set_variable OMPI_CXX "${CXX:-c++}"
      ;;
    cuda12 | msrv | release/*) ;; # Reached through their variables alone.
    *)
      add_path PATH back "$prefix/bin"
      add_path CMAKE_PROGRAM_PATH back "$prefix/bin"
      ;;
  esac
  if [[ "$name" == clang ]]; then set_variable LIBCLANG_PATH "$prefix/lib"; fi
}

# use_environments NAME...: installs each if need be, and activates it. One that cannot be had is
# recorded as skipped, which leaves the system's tools to do what they can.
use_environments() {
  local name
  for name in "$@"; do
    [[ -f "$ROOT/env/$name.yml" || -f "$ROOT/env/$name.apt" ]] ||
      die "there is no environment '$name' in env/"
    if [[ "$name" == rust ]] && has cargo; then continue; fi
    if [[ "$name" == abigail ]] && has abidiff; then continue; fi
    if needs_packages "$name" && ! find_installer >/dev/null; then
      skip "the $name environment" "none of micromamba, mamba and conda is installed"
    elif needs_apt_packages "$name" && ! has apt-get; then
      skip "the $name environment" "it needs apt-get; install env/$name.apt's programs yourself"
    elif install_environment "$name"; then
      activate_environment "$name"
    else
      skip "the $name environment" "it did not install (the reason is above)"
    fi
  done
}

# Every environment of env/ but those in its folders, or those named in MUON_ENVS.
use_all_environments() {
  local names=() file
  if [[ -n "${MUON_ENVS+set}" ]]; then
    read -ra names <<<"$MUON_ENVS"
  else
    for file in "$ROOT"/env/*.{yml,apt}; do
      if [[ -f "$file" ]]; then names+=("$(basename "${file%.*}")"); fi
    done
  fi
  use_environments ${names[@]+"${names[@]}"}
}
