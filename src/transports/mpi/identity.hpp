// Which MPI this is. Open MPI and MPICH have different ABIs, and a call across them would crash.
#pragma once

#include <string>

namespace muon::mpi {

// The first line of the library's version. Throws MUON_ERROR_UNAVAILABLE if the plugin was built
// for another MPI than the process uses. It calls only what is alike in both ABIs.
std::string identify();

}  // namespace muon::mpi
