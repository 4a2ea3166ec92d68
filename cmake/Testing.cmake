# Helpers for registering suites with CTest.
find_package(GTest QUIET)

# What `./dev test --quick` builds and runs. It must end within five minutes of a clone, on two cores.
set(MUON_QUICK_SUITES abi.client_1_0 abi.dlopen abi.static api checkpoint_api checkpoint_core
    conformance cpu layout python python_core schedule transports)
add_custom_target(muon_quick_tests)

# muon_label_if_quick(NAME [targets...]): if the test NAME is listed above, labels it `quick` and
# has muon_quick_tests build its targets.
function(muon_label_if_quick name)
  if(name IN_LIST MUON_QUICK_SUITES)
    set_property(TEST ${name} APPEND PROPERTY LABELS quick)
    foreach(target IN LISTS ARGN)
      add_dependencies(muon_quick_tests ${target})
    endforeach()
  endif()
endfunction()

# Reports a suite as skipped, or fails where every component is required.
function(muon_skip_suite name reason)
  if(MUON_REQUIRE_ALL)
    message(SEND_ERROR "The suite ${name} cannot run: ${reason}")
  endif()
  message(STATUS "Skipping the suite ${name}: ${reason}")
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "SKIPPED: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")
  muon_label_if_quick(${name})
endfunction()

# muon_add_gtest(NAME SOURCES files... [LIBRARIES targets...] [NO_TEST]): the program NAME_test, and
# unless NO_TEST, the test NAME that runs it.
function(muon_add_gtest name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "NO_TEST" "" "SOURCES;LIBRARIES")
  if(NOT GTest_FOUND)
    muon_skip_suite(${name} "GoogleTest was not found")
    return()
  endif()
  add_executable(${name}_test ${arg_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${arg_LIBRARIES} muon_internal GTest::gtest_main)
  # Test bodies are slow to optimise and quick to run. Heavy arithmetic belongs in a library.
  target_compile_options(${name}_test PRIVATE -O0)
  if(NOT arg_NO_TEST)
    add_test(NAME ${name} COMMAND ${name}_test)
    set_tests_properties(${name} PROPERTIES TIMEOUT 600 LABELS native)
    muon_label_if_quick(${name} ${name}_test)
  endif()
endfunction()
