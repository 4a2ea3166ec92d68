# Rust, installed only where the system has no cargo.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rust=1.96.0
