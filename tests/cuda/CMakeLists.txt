# Each suite is linked twice: NAME runs on the mocks, and NAME_gpu on a GPU, or reports a skip.
if(NOT TARGET muon_nccl_plugin)
  if(MUON_WITH_CUDA)
    muon_skip_suite(cuda "the CUDA and NCCL plugins are not built")
  endif()
  return()
endif()
if(NOT GTest_FOUND)
  muon_skip_suite(cuda "GoogleTest was not found")
  return()
endif()

set(MUON_MOCKS_DIR "${CMAKE_CURRENT_BINARY_DIR}/plugins")
add_subdirectory(ptx)

function(add_test_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC muon_cuda_headers GTest::gtest)
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON)
endfunction()

# add_cuda_test(NAME PROGRAM FILTER [VARIABLE=VALUE...])
function(add_cuda_test name program filter)
  set(plugins "${MUON_MOCKS_DIR}")
  if(program MATCHES "_gpu$")
    set(plugins "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}")
  elseif(program MATCHES "_compiled$")
    set(plugins "${MUON_MOCKS_DIR}/compiled")
  endif()
  add_test(NAME ${name} COMMAND ${program}_test --gtest_filter=${filter})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 LABELS native SKIP_RETURN_CODE 77
                       ENVIRONMENT "MUON_PLUGIN_PATH=${plugins};${ARGN}")
endfunction()

add_test_objects(cuda_on_gpu on_gpu.cpp)
add_test_objects(cuda_kernel_tests kernels_test.cpp lines_test.cpp programs_test.cpp)
add_test_objects(cuda_hopper_tests hopper_product.cpp hopper_product_test.cpp)
add_test_objects(cuda_conformance backend.cpp graph_test.cpp target.cpp)
set(device_suite cuda_kernel_tests muon_cpu_device muon_cpu_kernels muon_base)
set(steps_suite cuda_conformance muon_conformance muon)

add_executable(cuda_device_gpu_test)
add_executable(cuda_steps_gpu_test)
target_link_libraries(cuda_device_gpu_test PRIVATE ${device_suite} cuda_hopper_tests
                      muon_hopper_kernel cuda_on_gpu CUDA::cudart_static)
target_link_libraries(cuda_steps_gpu_test PRIVATE ${steps_suite} cuda_on_gpu CUDA::cudart_static)
add_dependencies(cuda_device_gpu_test muon_cuda_plugin)
add_dependencies(cuda_steps_gpu_test muon_cuda_plugin muon_nccl_plugin)
if(NOT MUON_SANITIZE)
  add_cuda_test(cuda_device_gpu cuda_device_gpu Kernels.*)
  add_cuda_test(cuda_steps_gpu cuda_steps_gpu * MUON_TEST_FULL_SIZE=1)
endif()

# The mocks are written against NVIDIA's headers, which the plugins do without.
find_path(MUON_CUBLASLT_INCLUDE_DIR cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_path(MUON_NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT ENV NCCL_HOME
          PATH_SUFFIXES include)
find_program(MUON_CUOBJDUMP cuobjdump HINTS "${CUDAToolkit_BIN_DIR}")
if(NOT MUON_CUBLASLT_INCLUDE_DIR OR NOT MUON_NCCL_INCLUDE_DIR OR NOT MUON_CUOBJDUMP)
  muon_skip_suite(cuda_mocks "it needs cuobjdump, cublasLt.h and nccl.h (set NCCL_ROOT)")
  return()
endif()
add_library(nvidia_headers INTERFACE)
target_include_directories(nvidia_headers SYSTEM INTERFACE "${MUON_CUBLASLT_INCLUDE_DIR}"
                           "${MUON_NCCL_INCLUDE_DIR}")
add_subdirectory(mocks)

add_test_objects(cuda_on_mocks on_mocks.cpp)
add_test_objects(cuda_declarations declarations_test.cpp)
add_test_objects(cuda_rule_tests nccl_ending_test.cpp nccl_test.cpp queue_test.cpp)
add_test_objects(cuda_step_tests cluster_test.cpp default_capture_test.cpp steps_test.cpp
                 xla_test.cpp "${PROJECT_SOURCE_DIR}/bindings/python/xla/handler.cpp")
target_link_libraries(cuda_declarations PRIVATE nvidia_headers)
target_link_libraries(cuda_rule_tests PRIVATE nvidia_headers)

set(on_mocks cuda_on_mocks mocks GTest::gtest_main)
add_executable(cuda_device_test)
add_executable(cuda_steps_test)
target_link_libraries(cuda_device_test PRIVATE ${device_suite} cuda_declarations cuda_rule_tests
                      ${on_mocks})
target_link_libraries(cuda_steps_test PRIVATE ${steps_suite} cuda_step_tests ${on_mocks})
if(NOT MUON_SANITIZE)
  # A second copy of the kernels, which takes the place of the mocks' because it is in the program.
  set(sanitizer -fsanitize=address,undefined -fno-sanitize-recover=undefined)
  target_sources(cuda_device_test PRIVATE mocks/kernels.cpp)
  target_compile_options(cuda_device_test PRIVATE -O1 -fvisibility=default ${sanitizer})
  target_link_options(cuda_device_test PRIVATE ${sanitizer})
  target_compile_definitions(cuda_rule_tests PUBLIC MUON_SANITIZED_KERNELS)
endif()

add_cuda_test(cuda_device cuda_device -Hopper.*)
add_cuda_test(cuda_steps cuda_steps * MUON_TEST_RANKS=nccl MUON_TEST_SCENARIOS=100)
add_cuda_test(cuda_steps_staged cuda_steps RandomLayouts.*:Graphs.*:Collectives.One*:Pointers.*
              MUON_TEST_RANKS=threads MUON_TEST_SCENARIOS=10 MUON_CUDA_PANELS=2)
if(MUON_SANITIZE)
  return()
endif()

# The same tests once more, with the kernels' PTX on the interpreter.
set(with_ptx ${MUON_CUDA_ARCHITECTURES})
list(FILTER with_ptx EXCLUDE REGEX "-real$|^native$")
if(with_ptx AND MUON_HAVE_HOPPER)
  add_test_objects(cuda_compiled_tests every_kernel.cpp hopper_test.cpp planted_faults_test.cpp)
  add_executable(cuda_compiled_test)
  target_link_libraries(cuda_compiled_test PRIVATE ${device_suite} ${steps_suite} cuda_compiled_tests
                        cuda_hopper_tests muon_hopper_kernel ${on_mocks})
  add_dependencies(cuda_compiled_test muon_cuda_compiled)
  add_cuda_test(cuda_compiled cuda_compiled Kernels.*:Hopper*:PlantedFaults.*-Hopper.MoreTiles*
                MUON_TEST_EVERY_KERNEL=1)
else()
  muon_skip_suite(cuda_compiled "it needs CUTLASS, and an architecture that keeps its PTX")
endif()

add_executable(cuda_count count.cpp "${PROJECT_SOURCE_DIR}/tools/bench/options.cpp"
               "${PROJECT_SOURCE_DIR}/tools/bench/workload.cpp")
target_link_libraries(cuda_count PRIVATE muon mocks)
add_dependencies(cuda_count muon_cuda_counted)
add_test(NAME cuda_count COMMAND cuda_count)
set_tests_properties(cuda_count PROPERTIES TIMEOUT 300
                     ENVIRONMENT "MUON_PLUGIN_PATH=${MUON_MOCKS_DIR}/counted")

find_program(MUON_PYTEST pytest)
if(NOT MUON_PYTEST)
  muon_skip_suite(cuda_binaries "it needs pytest")
  return()
endif()
list(JOIN MUON_CUDA_ARCHITECTURES , architectures)
set(settings "MUON_LIBRARY_DIR=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}" "MUON_CUOBJDUMP=${MUON_CUOBJDUMP}"
    "MUON_CUDA_ARCHITECTURES=${architectures}" "MUON_CUBLASLT=${MUON_CUBLASLT_LIBRARY}"
    "MUON_NCCL=${MUON_NCCL_LIBRARY}" "MUON_HAVE_HOPPER=${MUON_HAVE_HOPPER}")
add_test(NAME cuda_binaries COMMAND "${MUON_PYTEST}" -q -p no:cacheprovider "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties(cuda_binaries PROPERTIES TIMEOUT 300 ENVIRONMENT "${settings}")
