# The part of main.yml that `./dev test --quick` needs, at the same versions.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - ccache=4.14
  - cmake=4.4.4
  - gmock=1.14.0
  - gtest=1.14.0
  - ninja=1.13.2
  - numpy=2.5.4
  - pytest=9.1.1
  - python=3.12.15
  - swig=4.5.1
