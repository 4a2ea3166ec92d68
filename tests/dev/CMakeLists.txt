# The ./dev command itself.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  muon_skip_suite(dev "Python was not found")
  return()
endif()
add_test(NAME dev COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/test_dev.py")
set_tests_properties(dev PROPERTIES TIMEOUT 120)
