# The CUDA toolkit, enough to compile and link the plugins on a machine with no GPU.
# cuda-nvcc-impl is nvcc without a host compiler of its own: the system's is used.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-cudart-dev=13.0.96
  - cuda-cuobjdump=13.0.85
  - cuda-nvcc-impl=13.0.88
  - cuda-nvtx-dev=13.0.85
  - cuda-version=13.0
  - cutlass=4.3.5
  - libcublas-dev=13.1.0.3
  - nccl=2.29.3.1
