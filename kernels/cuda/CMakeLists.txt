if(NOT MUON_HAVE_CUDA)
  return()
endif()

add_library(muon_cuda_kernels OBJECT kernels.cu)
target_link_libraries(muon_cuda_kernels PRIVATE muon_internal)
# As on the CPU, nothing is contracted into fused multiply-adds.
target_compile_options(muon_cuda_kernels PRIVATE --fmad=false ${MUON_NVCC_OPTIONS})
set_target_properties(muon_cuda_kernels PROPERTIES CUDA_ARCHITECTURES "${MUON_CUDA_ARCHITECTURES}")
