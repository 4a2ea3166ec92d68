# The site, and the SDK archive of this build. `./dev package --check` tests the real packages.
if(MUON_SANITIZE)
  return()
endif()
if(NOT TARGET muon_docs OR NOT TARGET muon_python)
  muon_skip_suite(sdk "it needs Doxygen, Python, and the examples")
  return()
endif()

get_target_property(python muon_python INTERPRETER)
get_target_property(build_site muon_docs SITE_COMMAND)
add_test(NAME sdk.site COMMAND ${build_site} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
add_test(NAME sdk.archive
         COMMAND "${python}" -m pytest -q "${CMAKE_CURRENT_SOURCE_DIR}/test_archive.py")
# An install copies the site, which sdk.site replaces.
set_tests_properties(sdk.site sdk.archive PROPERTIES RESOURCE_LOCK site)
set_tests_properties(sdk.site PROPERTIES TIMEOUT 300 FIXTURES_SETUP site)
set_tests_properties(sdk.archive PROPERTIES TIMEOUT 600 FIXTURES_REQUIRED site ENVIRONMENT
                     "MUON_BUILD=${PROJECT_BINARY_DIR};MUON_REQUIRE_ALL=${MUON_REQUIRE_ALL}")
