# Builds as part of the project, or by itself against an installed library.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(meshmuon_examples C)
  find_package(meshmuon REQUIRED)
  find_package(Threads REQUIRED)
  set(library meshmuon::muon)
else()
  set(library muon)
endif()

add_executable(muon-minimal minimal.c)
target_link_libraries(muon-minimal PRIVATE ${library})

add_library(example_model OBJECT train/layers.c train/model.c train/support.c train/text.c)
target_include_directories(example_model PUBLIC train)
target_link_libraries(example_model PUBLIC m)
# The model's plain loops are fast enough only when vectorised, whatever the build type.
target_compile_options(example_model PRIVATE -O3)

add_executable(muon-train train/main.c train/options.c train/sharded.c train/train.c)
target_link_libraries(muon-train PRIVATE example_model ${library} Threads::Threads)
