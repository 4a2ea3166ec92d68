# The version stands in muon.h, and everything else reads it from there.
file(STRINGS "${CMAKE_CURRENT_LIST_DIR}/../include/muon.h" version_lines
     REGEX "^#define MUON_VERSION_")
foreach(part MAJOR MINOR PATCH)
  string(REGEX MATCH "MUON_VERSION_${part} ([0-9]+)" _ "${version_lines}")
  list(APPEND version_parts ${CMAKE_MATCH_1})
endforeach()
list(JOIN version_parts . MUON_VERSION)
