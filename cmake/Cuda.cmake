# Finds the CUDA toolkit, and NCCL's and CUTLASS's headers. Sets MUON_HAVE_CUDA, MUON_HAVE_NCCL and
# MUON_HAVE_HOPPER, and where the plugins cannot both be built, MUON_NO_NCCL_REASON.
#
# The plugins link the CUDA runtime statically, and open cuBLASLt and NCCL when they are first used.
set(MUON_HAVE_CUDA OFF)
set(MUON_HAVE_NCCL OFF)
set(MUON_HAVE_HOPPER OFF)

macro(muon_without_cuda reason)
  if(MUON_WITH_CUDA AND NOT MUON_WITH_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "MUON_WITH_CUDA is ${MUON_WITH_CUDA}, but ${reason}")
  endif()
  set(MUON_NO_NCCL_REASON "${reason}")
  message(STATUS "Not building the CUDA and NCCL plugins: ${reason}")
endmacro()

if(NOT MUON_WITH_CUDA)
  muon_without_cuda("MUON_WITH_CUDA is off")
  return()
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  muon_without_cuda("C++20 in CUDA needs CMake 3.25.2 or later")
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  muon_without_cuda("no working nvcc was found (set CUDACXX)")
  return()
endif()
if(DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED MUON_CUDA_ARCHITECTURES)
  set(MUON_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CACHE STRING "The GPUs to compile for")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 QUIET)
find_path(MUON_CUBLASLT_INCLUDE_DIR cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT CUDAToolkit_FOUND OR NOT MUON_CUBLASLT_INCLUDE_DIR)
  muon_without_cuda("CUDA 12 or later, with cublasLt.h, was not found")
  return()
endif()
set(MUON_HAVE_CUDA ON)

set(architectures 80-real 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100-real)
endif()
set(MUON_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "The GPUs to compile for")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(MUON_NVCC_OPTIONS -Xptxas=--warn-on-spills)
if(MUON_WARNINGS_AS_ERRORS)
  list(APPEND MUON_NVCC_OPTIONS --Werror=all-warnings)
endif()

# The headers alone, so that tests can link the same objects to doubles of the libraries.
add_library(muon_cuda_headers INTERFACE)
target_include_directories(muon_cuda_headers SYSTEM INTERFACE
                           ${CUDAToolkit_INCLUDE_DIRS} "${MUON_CUBLASLT_INCLUDE_DIR}")
target_link_libraries(muon_cuda_headers INTERFACE muon_internal)

find_path(MUON_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT ENV NCCL_HOME
          PATH_SUFFIXES include)
if(MUON_NCCL_INCLUDE_DIR)
  set(MUON_HAVE_NCCL ON)
else()
  set(MUON_NO_NCCL_REASON "nccl.h was not found (set NCCL_ROOT)")
  message(STATUS "Not building the NCCL plugin: ${MUON_NO_NCCL_REASON}")
endif()

# Where the plugins look for a library that the system's loader does not find.
if(MUON_RELOCATABLE)
  set(MUON_CUDA_LIBRARY_DIR /usr/local/cuda/lib64)
  set(MUON_NCCL_LIBRARY_DIR /usr/local/cuda/lib64)
else()
  set(MUON_CUDA_LIBRARY_DIR "${CUDAToolkit_LIBRARY_DIR}")
  set(MUON_NCCL_LIBRARY_DIR "${MUON_NCCL_INCLUDE_DIR}/../lib")
endif()

set(MUON_WITH_HOPPER AUTO CACHE STRING "Build the Hopper symmetric product: AUTO, ON or OFF")
find_path(MUON_CUTLASS_INCLUDE_DIR cutlass/gemm/collective/collective_mma_decl.hpp
          HINTS ENV CUTLASS_ROOT PATH_SUFFIXES include)
if(MUON_WITH_HOPPER AND MUON_CUTLASS_INCLUDE_DIR)
  set(MUON_HAVE_HOPPER ON)
elseif(MUON_WITH_HOPPER AND NOT MUON_WITH_HOPPER STREQUAL AUTO)
  message(FATAL_ERROR "MUON_WITH_HOPPER is on, but CUTLASS was not found (set CUTLASS_ROOT)")
endif()
