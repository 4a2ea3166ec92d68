# Whole steps over MPI processes, against one rank.
include(../transports/Mpi.cmake)
if(mpi IN_LIST MUON_MPI_FLAVOURS)
  add_executable(mpi_steps_test steps_test.cpp)
  target_compile_options(mpi_steps_test PRIVATE -O0)
  target_link_libraries(mpi_steps_test PRIVATE muon_test_support muon muon_test_mpi)
  add_dependencies(mpi_steps_test muon_mpi_plugin)
  muon_add_mpi_test(mpi_steps mpi 8 $<TARGET_FILE:mpi_steps_test>)
endif()
