# The manual: its code runs as shown, and what it links to and names exists.
if(MUON_SANITIZE)
  return()
endif()
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND)
  muon_skip_suite(docs "Python was not found")
  return()
endif()

# add_docs_test(NAME INTERPRETER [VARIABLE=VALUE...]): the test docs.NAME, which runs test_NAME.py.
function(add_docs_test name interpreter)
  add_test(NAME docs.${name} COMMAND "${interpreter}" "${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py")
  set_tests_properties(docs.${name} PROPERTIES TIMEOUT 300 ENVIRONMENT "${ARGN}")
endfunction()

add_docs_test(references "${Python3_EXECUTABLE}")

find_program(MUON_PKG_CONFIG pkg-config)
if(MUON_PKG_CONFIG)
  add_docs_test(c "${Python3_EXECUTABLE}" "CMAKE=${CMAKE_COMMAND}"
                "BUILD=${PROJECT_BINARY_DIR}" "LIBDIR=${CMAKE_INSTALL_LIBDIR}")
  set_tests_properties(docs.c PROPERTIES RESOURCE_LOCK site)
else()
  muon_skip_suite(docs.c "pkg-config was not found")
endif()

if(NOT TARGET muon_python)
  return()
endif()
get_target_property(python muon_python INTERPRETER)
foreach(framework torch optax)
  set(probe "import importlib.util as u, sys; sys.exit(u.find_spec('${framework}') is None)")
  execute_process(COMMAND "${python}" -c "${probe}" RESULT_VARIABLE missing ERROR_QUIET)
  if(missing)
    muon_skip_suite(docs.${framework} "${framework} was not found")
  else()
    add_docs_test(${framework} "${python}"
                  "PYTHONPATH=${PROJECT_BINARY_DIR}/python" JAX_PLATFORMS=cpu)
  endif()
endforeach()
