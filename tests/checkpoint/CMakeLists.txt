# The format and its failure modes, without an optimizer. The linker sends the product's system
# calls through faults.cpp.
muon_add_gtest(checkpoint_core LIBRARIES muon_checkpoint muon_layout muon_base
               SOURCES damage_test.cpp durability_test.cpp format_test.cpp reshard_test.cpp)
if(TARGET checkpoint_core_test)
  add_library(checkpoint_support OBJECT faults.cpp job.cpp)
  target_link_libraries(checkpoint_support PUBLIC muon_internal)
  target_link_libraries(checkpoint_core_test PRIVATE checkpoint_support)
  set_target_properties(checkpoint_core_test PROPERTIES UNITY_BUILD ON)
  foreach(call close fsync mkdir openat pread renameat unlinkat write)
    target_link_options(checkpoint_core_test PRIVATE "LINKER:--wrap=${call}")
  endforeach()
endif()

muon_add_gtest(checkpoint_api SOURCES api_test.cpp samples_test.cpp LIBRARIES muon_test_support muon)
if(TARGET checkpoint_api_test)
  target_compile_definitions(checkpoint_api_test PRIVATE
                             "MUON_SAMPLES=\"${CMAKE_CURRENT_SOURCE_DIR}\"")
  set_target_properties(checkpoint_api_test PROPERTIES UNITY_BUILD ON)
endif()

# The rest runs once, in the build without a sanitizer.
if(MUON_SANITIZE)
  return()
endif()

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
set(missing ON)
if(Python3_FOUND AND TARGET checkpoint_api_test)
  execute_process(
    COMMAND "${Python3_EXECUTABLE}" -c
            "from importlib.util import find_spec; assert find_spec('safetensors') and find_spec('torch')"
    RESULT_VARIABLE missing ERROR_QUIET)
endif()
if(missing)
  muon_skip_suite(checkpoint_safetensors "GoogleTest, PyTorch or safetensors was not found")
else()
  add_test(NAME checkpoint_safetensors
           COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/test_safetensors.py"
                   $<TARGET_FILE:checkpoint_api_test>)
  set_tests_properties(checkpoint_safetensors PROPERTIES TIMEOUT 300)
endif()

find_program(MUON_FUZZ_COMPILER clang++)
if(MUON_FUZZ_COMPILER)
  # One translation unit, since the standard headers are most of each file's cost.
  file(GLOB sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/base/*.cpp"
       "${PROJECT_SOURCE_DIR}/src/checkpoint/*.cpp" "${PROJECT_SOURCE_DIR}/src/layout/box*.cpp")
  list(FILTER sources EXCLUDE REGEX "/save.cpp$")
  list(TRANSFORM sources PREPEND "-include" OUTPUT_VARIABLE includes)
  set(fuzzer "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/checkpoint_fuzzer")
  add_custom_command(
    OUTPUT "${fuzzer}"
    COMMAND "${MUON_FUZZ_COMPILER}" -std=c++20 -O0 -gline-tables-only
            -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=undefined
            "-I${PROJECT_SOURCE_DIR}" "-I${PROJECT_SOURCE_DIR}/include" ${includes}
            -MD -MF fuzzer.d "${CMAKE_CURRENT_SOURCE_DIR}/fuzzer.cpp" -o "${fuzzer}"
    DEPENDS fuzzer.cpp ${sources}
    DEPFILE fuzzer.d
    VERBATIM)
  add_custom_target(checkpoint_fuzzer ALL DEPENDS "${fuzzer}")
  file(GLOB seeds CONFIGURE_DEPENDS corpus/*)
  list(JOIN seeds , seeds)
  add_test(NAME checkpoint_fuzz
           COMMAND "${fuzzer}" -seed=1 -runs=6000 -max_len=4096 -timeout=60 -verbosity=0
                   -print_final_stats=1 "-seed_inputs=${seeds}")
  set_tests_properties(checkpoint_fuzz PROPERTIES TIMEOUT 300)
else()
  muon_skip_suite(checkpoint_fuzz "clang++ was not found")
endif()
