# The oldest Rust that the crates declare, for the test rust_oldest. It is not on PATH.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rust=1.82.0
