# shellcheck shell=bash
# Makes an environment from the distribution's packages, without root and without changing the system.

# install_apt_packages NAME: unpacks those of env/NAME.apt, and the dependencies that the system lacks.
install_apt_packages() {
  local name="$1" prefix="$DEV_HOME/$1" names package program
  local state="$prefix/apt" files="$prefix/root"
  local apt=(apt-get --quiet=2 --yes -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)"
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache"
    -o "Dir::State::extended_states=$state/extended_states")
  say "installing the $name environment into $prefix"
  rm -rf "$state" "$files"
  mkdir -p "$state/lists/partial" "$state/cache/archives/partial" "$files" "$prefix/bin" || return 1
  mapfile -t names < <(sed '/^#/d' "$ROOT/env/$name.apt")
  "${apt[@]}" update >&2 || return 1
  "${apt[@]}" install --download-only --reinstall --no-install-recommends "${names[@]}" >&2 || return 1
  for package in "$state"/cache/archives/*.deb; do dpkg-deb --extract "$package" "$files" || return 1; done
  rm -rf "$state"

  # Only these programs see the unpacked libraries.
  for program in "$files"/usr/bin/*; do
    printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
      "$files/usr/lib/$(uname -m)-linux-gnu:$files/usr/lib/$(uname -m)-linux-gnu/libabigail" \
      "$program" >"$prefix/bin/${program##*/}"
    chmod +x "$prefix/bin/${program##*/}"
  done
  mark_current "$name" "$name.apt"
}
