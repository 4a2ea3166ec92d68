if(MUON_SANITIZE)
  return()
endif()
add_test(NAME binding_versions
         COMMAND "${CMAKE_COMMAND}" -P "${CMAKE_CURRENT_SOURCE_DIR}/versions.cmake")

# For the Rust and Julia suites. It names no function of libmuon, yet must bring it along.
add_library(newer_library MODULE newer_library.c)
target_compile_definitions(newer_library PRIVATE _GNU_SOURCE)
target_link_options(newer_library PRIVATE LINKER:--no-as-needed)
target_link_libraries(newer_library PRIVATE muon ${CMAKE_DL_LIBS})

include(../rust/Cargo.cmake)
find_program(MUON_JULIA julia)
if(NOT MUON_CARGO OR NOT MUON_JULIA OR NOT TARGET muon_python)
  muon_skip_suite(interop "it needs Cargo, Julia and the Python binding")
  return()
endif()
get_target_property(python muon_python INTERPRETER)

add_executable(interop_worker worker.c)
target_link_libraries(interop_worker PRIVATE muon)

add_test(NAME interop COMMAND "${python}" -m pytest -q -p no:cacheprovider
                              "${CMAKE_CURRENT_SOURCE_DIR}/test_interop.py")
set(environment
    "MUON_INTEROP_C=$<TARGET_FILE:interop_worker>"
    "MUON_INTEROP_RUST=${MUON_CARGO_TARGET_DIR}/debug/interop"
    "MUON_INTEROP_JULIA=${MUON_JULIA}"
    "JULIA_LOAD_PATH=${PROJECT_SOURCE_DIR}/bindings/julia:@stdlib"
    "MUON_LIBRARY=$<TARGET_FILE:muon>"
    "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
set_tests_properties(interop PROPERTIES
                     ENVIRONMENT "${environment}" FIXTURES_REQUIRED rust_programs TIMEOUT 600
                     ENVIRONMENT_MODIFICATION "${MUON_CARGO_LIBRARY_PATH}")
