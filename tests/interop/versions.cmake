# Cargo and Julia cannot read the version from muon.h, so this holds their files to it.
cmake_path(SET root NORMALIZE "${CMAKE_CURRENT_LIST_DIR}/../..")
include("${root}/cmake/Version.cmake")

function(check_version file line_start)
  file(STRINGS "${root}/${file}" line REGEX "^${line_start}" LIMIT_COUNT 1)
  string(FIND "${line}" "version = \"${MUON_VERSION}\"" found)
  if(found EQUAL -1)
    message(SEND_ERROR "${file} has `${line}`, but muon.h has the version ${MUON_VERSION}")
  endif()
endfunction()

check_version(bindings/rust/Cargo.toml "version ")
check_version(bindings/rust/Cargo.toml "meshmuon-sys ")
check_version(bindings/julia/Project.toml "version ")
