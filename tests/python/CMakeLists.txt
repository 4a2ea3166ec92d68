# One suite for each folder of bindings/python/tests.
if(NOT TARGET muon_python OR MUON_SANITIZE)
  return()
endif()

get_target_property(python muon_python INTERPRETER)
set(tests_dir "${PROJECT_SOURCE_DIR}/bindings/python/tests")
execute_process(COMMAND "${python}" -c "import numpy, pytest" RESULT_VARIABLE missing ERROR_QUIET)
if(missing)
  muon_skip_suite(python "NumPy or pytest was not found")
  return()
endif()

file(GLOB files CONFIGURE_DEPENDS RELATIVE "${tests_dir}" "${tests_dir}/*/test_*.py")
list(TRANSFORM files REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)
set(environment "PYTHONPATH=${PROJECT_BINARY_DIR}/python" "MUON_REQUIRE_ALL=${MUON_REQUIRE_ALL}")
foreach(folder IN LISTS folders)
  add_test(NAME python_${folder}
           COMMAND "${python}" -m pytest -q -p no:cacheprovider "${tests_dir}/${folder}")
  # pytest's status is 5 when a missing package leaves it no test to run.
  set_tests_properties(python_${folder} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 1800
                       LABELS python SKIP_RETURN_CODE 5)
  muon_label_if_quick(python_${folder} muon_python)
endforeach()
