# An aarch64 compiler and emulator, to test the NEON kernels on x86-64.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_impl_linux-aarch64=15.2.0
  - qemu-execve-aarch64=10.2.2
  - sysroot_linux-aarch64=2.28
