if(MUON_SANITIZE)
  return()
endif()
include(Cargo.cmake)
if(NOT MUON_CARGO)
  muon_skip_suite(rust "Cargo was not found")
  return()
endif()
include(../transports/Mpi.cmake)

# bindgen needs libclang, and rsmpi needs bindgen.
file(GLOB libclang "$ENV{LIBCLANG_PATH}/libclang.so*" /usr/lib/llvm-*/lib/libclang*.so*)
set(features meshmuon/candle)
if(MUON_MPI_FLAVOURS AND libclang)
  string(APPEND features ,meshmuon/rsmpi)
endif()

# One set of features and one folder for every run, `./dev lint`'s too, so that candle compiles once.
set(workspace --workspace --features ${features})
set(programs "${MUON_CARGO_TARGET_DIR}/debug")
set(environment
    "CARGO_TARGET_DIR=${MUON_CARGO_TARGET_DIR}"
    "MUON_LIB_DIR=$<TARGET_FILE_DIR:muon>"
    "RUSTDOC=${CMAKE_CURRENT_SOURCE_DIR}/rustdoc.sh")

add_custom_target(rust_clippy
                  COMMAND "${CMAKE_COMMAND}" -E env ${environment}
                          "${CMAKE_CURRENT_SOURCE_DIR}/clippy.sh" ${workspace}
                  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/bindings/rust" VERBATIM)
add_dependencies(rust_clippy muon)

function(muon_add_rust_test name)
  add_test(NAME ${name} COMMAND ${ARGN} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/bindings/rust")
  set_tests_properties(${name} PROPERTIES
                       ENVIRONMENT "${environment}" LABELS rust TIMEOUT 1500
                       ENVIRONMENT_MODIFICATION "${MUON_CARGO_LIBRARY_PATH}"
                       FIXTURES_REQUIRED rust_programs)
endfunction()

muon_add_rust_test(rust_build "${MUON_CARGO}" build ${workspace} --bins --examples --tests)
set_tests_properties(rust_build PROPERTIES FIXTURES_REQUIRED "" FIXTURES_SETUP rust_programs COST 300)

muon_add_rust_test(rust "${MUON_CARGO}" test ${workspace} --tests)
muon_add_rust_test(rust_docs "${MUON_CARGO}" test ${workspace} --doc)
muon_add_rust_test(rust_example_train "${programs}/examples/train")
muon_add_rust_test(rust_example_candle "${programs}/examples/candle")

muon_add_rust_test(rust_newer_library "${MUON_CARGO}" test ${workspace} --tests -- --ignored newer_library::)
set_property(TEST rust_newer_library APPEND PROPERTY ENVIRONMENT
             "LD_PRELOAD=$<TARGET_FILE:newer_library>")
set_tests_properties(rust_newer_library PROPERTIES PASS_REGULAR_EXPRESSION "ok. 1 passed")

if(TARGET muon_cuda_on_mocks)
  muon_add_rust_test(rust_cuda "${MUON_CARGO}" test ${workspace} --tests -- --ignored cuda::)
  set(mocks $<TARGET_FILE:mock_cublaslt> $<TARGET_FILE:mock_nccl> $<TARGET_FILE:mock_cudart>)
  list(JOIN mocks : mocks)
  set_property(TEST rust_cuda APPEND PROPERTY ENVIRONMENT "MUON_CUDA_LIBRARIES=${mocks}"
               "MUON_PLUGIN_PATH=$<TARGET_FILE_DIR:muon_cuda_on_mocks>")
  set_tests_properties(rust_cuda PROPERTIES PASS_REGULAR_EXPRESSION "ok. 1 passed")

  # A target, so that the default run does not compile candle twice.
  list(GET CUDAToolkit_INCLUDE_DIRS 0 cuda_headers)
  add_custom_target(rust_candle_cuda
                    COMMAND "${CMAKE_COMMAND}" -E env ${environment}
                            "${CMAKE_CURRENT_SOURCE_DIR}/candle_cuda/run.sh"
                            "$<TARGET_FILE_DIR:muon_cuda_on_mocks>" "${cuda_headers}" ${workspace}
                    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/bindings/rust" USES_TERMINAL VERBATIM)
  add_dependencies(rust_candle_cuda muon muon_cuda_on_mocks muon_nccl_on_mocks mock_cublaslt mock_nccl)
  # Never built: it gives clang-tidy the flags with which run.sh compiles this.
  add_library(candle_mock_driver OBJECT EXCLUDE_FROM_ALL candle_cuda/driver.c)
  target_link_libraries(candle_mock_driver PRIVATE muon_cuda_headers)
elseif(MUON_WITH_CUDA)
  muon_skip_suite(rust_cuda "the CUDA plugin's mocks were not built")
endif()

# This too compiles candle again.
add_custom_target(rust_candle_oldest
                  COMMAND "${CMAKE_COMMAND}" -E env ${environment}
                          "${CMAKE_CURRENT_SOURCE_DIR}/candle_oldest.sh" ${workspace}
                  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}/bindings/rust" USES_TERMINAL VERBATIM)
add_dependencies(rust_candle_oldest muon)

# candle itself needs a newer Rust. rsmpi does not, but compiling its bindgen would triple the time.
if(DEFINED ENV{MUON_ENV_MSRV})
  add_test(NAME rust_oldest
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/oldest.sh" "$ENV{MUON_ENV_MSRV}"
                   "${PROJECT_SOURCE_DIR}/bindings/rust/meshmuon" bundled,cuda,dynamic,half,mpi)
  set_tests_properties(rust_oldest PROPERTIES LABELS rust TIMEOUT 1500
                       ENVIRONMENT "CARGO_TARGET_DIR=${MUON_CARGO_TARGET_DIR}-oldest")
else()
  muon_skip_suite(rust_oldest "the msrv environment was not found")
endif()

if(libclang)
  muon_add_rust_test(rust_drift "${programs}/generate" --check)
else()
  muon_skip_suite(rust_drift "libclang was not found; set LIBCLANG_PATH")
endif()

if(features MATCHES mpi)
  muon_add_mpi_test(rust_example_train_mpi mpi 2 "${programs}/examples/train" --mpi)
  muon_add_mpi_test(rust_example_rsmpi mpi 2 "${programs}/examples/rsmpi")
  list(GET MPI_C_LIBRARIES 0 libmpi)
  cmake_path(GET libmpi PARENT_PATH mpi_folder)
  set(paths "${MUON_CARGO_LIBRARY_PATH}" "LD_LIBRARY_PATH=path_list_append:${mpi_folder}")
  set_tests_properties(rust_example_train_mpi rust_example_rsmpi PROPERTIES
                       FIXTURES_REQUIRED rust_programs ENVIRONMENT_MODIFICATION "${paths}")
elseif(MUON_MPI_FLAVOURS)
  muon_skip_suite(rust_rsmpi "rsmpi needs libclang; set LIBCLANG_PATH")
endif()

add_test(NAME rust_new_crate
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/new_crate.sh" "${PROJECT_SOURCE_DIR}" "${PROJECT_BINARY_DIR}")
set_tests_properties(rust_new_crate PROPERTIES LABELS rust TIMEOUT 1500 COST 100 RESOURCE_LOCK site)
