# shellcheck shell=bash
# Sorts the project's files by language, for the formatters and linters.

C_FILES=()
PYTHON_FILES=()
RUST_FILES=()
SHELL_FILES=()

is_generated() {
  [[ "$(head -n 3 "$1")" =~ @generated|[Gg]enerated\ (by|from) ]]
}

is_shell_script() {
  local line
  read -r line <"$1" && [[ "$line" =~ ^#!.*(bash|/sh)$ ]]
}

sort_file() {
  local file="$1" language
  case "$file" in
    *.c | *.cc | *.cpp | *.cu | *.cuh | *.h | *.hpp) language=c ;;
    *.py | *.pyi) language=python ;;
    *.rs) language=rust ;;
    *.sh) language=shell ;;
    *) if [[ -x "$file" ]] && is_shell_script "$file"; then language=shell; else return 0; fi ;;
  esac
  if is_generated "$file"; then return 0; fi
  case "$language" in
    c) C_FILES+=("$file") ;;
    python) PYTHON_FILES+=("$file") ;;
    rust) RUST_FILES+=("$file") ;;
    shell) SHELL_FILES+=("$file") ;;
  esac
}

# collect_sources [PATH...]: fills the lists above with the files under the paths (by default, the
# whole project) that git doesn't ignore, and moves to the root, to which the lists are relative.
collect_sources() {
  local path file
  git -C "$ROOT" rev-parse --git-dir >/dev/null 2>&1 || die "this needs a git checkout"
  for path in "$@"; do [[ -e "$path" ]] || die "there is no file or folder '$path'"; done
  while IFS= read -r -d '' file; do
    if [[ -f "$ROOT/$file" ]]; then
      cd "$ROOT" && sort_file "$file"
    fi
  done < <(git ls-files -z --full-name --cached --others --exclude-standard -- "${@:-$ROOT}")
  cd "$ROOT" || return
}

# The pinned tool where its environment is active, since formats differ between versions.
clang_tool() { echo "${MUON_ENV_CLANG:+$MUON_ENV_CLANG/bin/}$1"; }
