#!/bin/sh
# Stable rustdoc passes a compile_fail example whatever the error. This one checks the error's code.
RUSTC_BOOTSTRAP=1 exec rustdoc "$@"
