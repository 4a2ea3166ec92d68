muon_add_subdirectories(.)
muon_add_subdirectories(devices)
muon_add_subdirectories(transports)

get_property(parts GLOBAL PROPERTY MUON_PARTS)
add_library(muon SHARED ${parts})
add_library(muon_static STATIC ${parts})
foreach(library muon muon_static)
  add_library(meshmuon::${library} ALIAS ${library})
  set_target_properties(${library} PROPERTIES OUTPUT_NAME muon LINKER_LANGUAGE CXX)
  target_include_directories(${library} INTERFACE
                             $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                             $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE -pthread ${CMAKE_DL_LIBS})
endforeach()
target_link_libraries(muon_static INTERFACE stdc++ m)

# With `nodelete`, dlclose cannot unmap code that a live handle's threads still run.
set_target_properties(muon PROPERTIES SOVERSION 1 LINK_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/api/muon.map")
target_link_options(muon PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/muon.map"
                    LINKER:-z,nodelete)
