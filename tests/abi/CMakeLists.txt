# The library as its clients see it, and the rules of its header and its folders.
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  muon_skip_suite(abi.rules "Python was not found")
  return()
endif()

# add_rule_test(NAME SCRIPT CLASS [VARIABLE=VALUE...])
function(add_rule_test name script class)
  add_test(NAME abi.${name}
           COMMAND Python3::Interpreter "${CMAKE_CURRENT_SOURCE_DIR}/${script}" ${class})
  set_tests_properties(abi.${name} PROPERTIES TIMEOUT 120 ENVIRONMENT "LC_ALL=C;${ARGN}")
endfunction()

add_rule_test(includes test_includes.py Includes)
add_rule_test(header test_abi.py Header)

foreach(compiler gcc clang)
  find_program(MUON_ABI_${compiler} ${compiler})
  if(MUON_ABI_${compiler})
    add_rule_test(header_${compiler} test_abi.py Compiles "COMPILER=${MUON_ABI_${compiler}}")
  else()
    muon_skip_suite(abi.header_${compiler} "${compiler} was not found")
  endif()
endforeach()
