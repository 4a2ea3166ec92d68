# The target muon_docs builds the reference and the manual in html/. It is not part of `all`.
find_program(MUON_DOXYGEN doxygen)
find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(NOT MUON_DOXYGEN OR NOT Python3_FOUND)
  return()
endif()

set(command "${Python3_EXECUTABLE}" -m tools.docs.build_site
    --doxygen "${MUON_DOXYGEN}" --version ${PROJECT_VERSION} "${PROJECT_BINARY_DIR}/html")
add_custom_target(muon_docs COMMAND ${command} WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" VERBATIM)
set_target_properties(muon_docs PROPERTIES SITE_COMMAND "${command}")
install(DIRECTORY "${PROJECT_BINARY_DIR}/html" TYPE DOC COMPONENT sdk OPTIONAL)
