# Open MPI, whose ABI differs from that of the main environment's MPICH.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openmpi=5.0.11
