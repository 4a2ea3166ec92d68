# The XLA FFI handler behind meshmuon.optax. It needs neither JAX nor Python to build.
add_library(muon_xla MODULE handler.cpp)
muon_add_to_python_package(muon_xla)
