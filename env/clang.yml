# The C and C++ linters, libFuzzer, and libclang for bindgen.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang=22.1.0
  - clang-format=22.1.0
  - clang-tools=22.1.0
  - clangxx=22.1.0
  - compiler-rt=22.1.0
  - libclang=22.1.0
