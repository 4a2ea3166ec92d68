# The SDK archive: `cpack` packs what `cmake --install` lays out.
string(TOLOWER "${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" platform)
set(CPACK_PACKAGE_FILE_NAME "${PROJECT_NAME}-${PROJECT_VERSION}-${platform}")
set(CPACK_GENERATOR TGZ)
set(CPACK_VERBATIM_VARIABLES ON)
# pip and Cargo make the source packages.
set(CPACK_SOURCE_GENERATOR "")
include(CPack)
