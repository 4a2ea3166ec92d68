# Julia, for its binding's tests.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - julia=1.12.5
