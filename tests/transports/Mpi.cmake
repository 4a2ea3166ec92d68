# The MPI libraries to test with. MUON_MPI_FLAVOURS lists `mpi`, which the build found, and `openmpi`
# if MUON_ENV_OPENMPI names a second one. Each has a plugin, muon_FLAVOUR_plugin, and a target to link
# with, muon_test_FLAVOUR.
set(MUON_MPI_FLAVOURS "")
if(NOT TARGET muon_mpi_plugin)
  if(MUON_WITH_MPI)
    cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME suite)
    muon_skip_suite(${suite}_mpi "MPI was not found")
  endif()
  return()
endif()

find_package(MPI QUIET COMPONENTS C)
set(launcher_mpi "${MPIEXEC_EXECUTABLE}")
set(launcher_openmpi "$ENV{MUON_ENV_OPENMPI}/bin/mpiexec")
set(without_cxx_bindings MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)

if(NOT TARGET muon_test_mpi)
  add_library(muon_test_mpi INTERFACE)
  target_link_libraries(muon_test_mpi INTERFACE MPI::MPI_C)
  target_compile_definitions(muon_test_mpi INTERFACE ${without_cxx_bindings})

  if(EXISTS "${launcher_openmpi}")
    add_library(muon_test_openmpi INTERFACE)
    # Not SYSTEM, so that it comes before a folder that holds GoogleTest and the other mpi.h.
    target_include_directories(muon_test_openmpi INTERFACE "$ENV{MUON_ENV_OPENMPI}/include")
    target_link_libraries(muon_test_openmpi INTERFACE "$ENV{MUON_ENV_OPENMPI}/lib/libmpi.so")
    target_compile_definitions(muon_test_openmpi INTERFACE ${without_cxx_bindings})

    get_target_property(sources muon_mpi_plugin SOURCES)
    list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/src/transports/mpi/" REGEX "\\.cpp$")
    add_library(muon_openmpi_plugin MODULE ${sources})
    target_link_libraries(muon_openmpi_plugin PRIVATE muon_internal muon_test_openmpi)
    set_target_properties(muon_openmpi_plugin PROPERTIES
                          OUTPUT_NAME muon_mpi EXPORT_COMPILE_COMMANDS OFF
                          LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/openmpi")
  else()
    muon_skip_suite(openmpi "MUON_ENV_OPENMPI names no Open MPI")
  endif()
endif()

list(APPEND MUON_MPI_FLAVOURS mpi)
if(TARGET muon_test_openmpi)
  list(APPEND MUON_MPI_FLAVOURS openmpi)
endif()

# Shared memory only, and as many ranks as a test asks for on any machine.
set(MUON_MPI_TEST_ENVIRONMENT
    UCX_TLS=self,sm FI_PROVIDER=shm,tcp FI_TCP_IFACE=lo
    OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm OMPI_MCA_mpi_yield_when_idle=1
    PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
    OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)

function(muon_set_mpi_test_properties name flavour)
  set(environment ${MUON_MPI_TEST_ENVIRONMENT}
      "MUON_PLUGIN_PATH=$<TARGET_FILE_DIR:muon_${flavour}_plugin>")
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 LABELS mpi ENVIRONMENT "${environment}")
endfunction()

# muon_add_mpi_test(NAME FLAVOUR RANKS command...)
function(muon_add_mpi_test name flavour ranks)
  add_test(NAME ${name} COMMAND "${launcher_${flavour}}" -n ${ranks} ${ARGN})
  muon_set_mpi_test_properties(${name} ${flavour})
endfunction()
