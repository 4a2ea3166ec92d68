# Helpers for the folders' own CMakeLists.txt.

# What internal code builds with: headers are included by their path from the project's root.
add_library(muon_internal INTERFACE)
target_include_directories(muon_internal INTERFACE
                           "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muon_internal INTERFACE Threads::Threads ${CMAKE_DL_LIBS})

# Adds each folder below `parent` that has a CMakeLists.txt.
function(muon_add_subdirectories parent)
  file(GLOB lists CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/${parent}/*/CMakeLists.txt")
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    cmake_path(NORMAL_PATH folder)
    add_subdirectory("${folder}")
  endforeach()
endfunction()

# muon_add_part(NAME sources...): the object library muon_NAME, which goes into libmuon.
function(muon_add_part name)
  add_library(muon_${name} OBJECT ${ARGN})
  target_link_libraries(muon_${name} PUBLIC muon_internal)
  # Most of a file's compile time goes to the headers that it shares with its neighbours. Kernels
  # stay apart, since their files differ in instruction set.
  if(MUON_UNITY_BUILD AND NOT name MATCHES "kernels$")
    set_target_properties(muon_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
  set_property(GLOBAL APPEND PROPERTY MUON_PARTS $<TARGET_OBJECTS:muon_${name}>)
endfunction()

# muon_add_plugin(NAME sources...): the target muon_NAME_plugin, built as libmuon_NAME.so.
function(muon_add_plugin name)
  set(target muon_${name}_plugin)
  add_library(${target} MODULE ${ARGN} $<TARGET_OBJECTS:muon_base>)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME muon_${name})
  target_link_libraries(${target} PRIVATE muon_internal)
  target_link_options(${target} PRIVATE
                      "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/runtime/plugin.map")
  set_property(GLOBAL APPEND PROPERTY MUON_PLUGINS ${target})
endfunction()
