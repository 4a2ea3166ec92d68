# The library as its clients see it, and the rules of its header and its folders.
add_library(abi_step_check OBJECT step_check.c)
target_include_directories(abi_step_check PUBLIC "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(abi_step_check PUBLIC m)

add_executable(abi_dlopen_client dlopen_client.c)
target_link_libraries(abi_dlopen_client PRIVATE abi_step_check ${CMAKE_DL_LIBS})
add_dependencies(abi_dlopen_client muon)
add_test(NAME abi.dlopen COMMAND abi_dlopen_client $<TARGET_FILE:muon>)

add_executable(abi_static_client static_client.c)
target_link_libraries(abi_static_client PRIVATE abi_step_check muon_static)
set_target_properties(abi_static_client PROPERTIES LINKER_LANGUAGE C)
add_test(NAME abi.static COMMAND abi_static_client)

# LINK_ONLY keeps today's header out of it.
add_executable(abi_client_1_0 version-1.0/client.c step_check.c)
target_include_directories(abi_client_1_0 PRIVATE version-1.0)
target_link_libraries(abi_client_1_0 PRIVATE $<LINK_ONLY:muon> m Threads::Threads)
add_test(NAME abi.client_1_0 COMMAND abi_client_1_0 "${CMAKE_CURRENT_BINARY_DIR}/checkpoint")
set_tests_properties(abi.dlopen abi.static abi.client_1_0 PROPERTIES TIMEOUT 120 LABELS native)
muon_label_if_quick(abi.dlopen abi_dlopen_client)
muon_label_if_quick(abi.static abi_static_client)
muon_label_if_quick(abi.client_1_0 abi_client_1_0)

muon_add_gtest(abi_struct_growth SOURCES struct_growth_test.cpp LIBRARIES muon_static)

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
add_rule_test(pinned test_frozen.py Pinned "CC=${CMAKE_C_COMPILER}")

foreach(compiler gcc clang)
  find_program(MUON_ABI_${compiler} ${compiler})
  if(MUON_ABI_${compiler})
    add_rule_test(header_${compiler} test_abi.py Compiles "COMPILER=${MUON_ABI_${compiler}}")
  else()
    muon_skip_suite(abi.header_${compiler} "${compiler} was not found")
  endif()
endforeach()

# A sanitizer brings a runtime of its own.
if(MUON_SANITIZE)
  return()
endif()
add_rule_test(library test_abi.py Library
              "LIBRARY=$<TARGET_FILE:muon>" "NM=${CMAKE_NM}" "READELF=${CMAKE_READELF}")

find_program(MUON_ABIDIFF abidiff)
find_program(MUON_ABIDW abidw)
if(MUON_ABIDW)
  execute_process(COMMAND "${MUON_ABIDW}" --help OUTPUT_VARIABLE help ERROR_VARIABLE help)
endif()
if(MUON_ABIDIFF AND help MATCHES exported-interfaces-only)
  # abidiff reads the types from the debugging information of the exported functions.
  target_compile_options(muon_api PRIVATE -g)
  add_rule_test(abidiff test_frozen.py Abidiff "ABIDIFF=${MUON_ABIDIFF}" "ABIDW=${MUON_ABIDW}"
                "CXX=${CMAKE_CXX_COMPILER}" "LIBRARY=$<TARGET_FILE:muon>")
else()
  muon_skip_suite(abi.abidiff "no abidiff was found that has --exported-interfaces-only")
endif()
