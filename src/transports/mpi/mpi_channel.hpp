#pragma once

#include <mpi.h>

#include <memory>

#include "src/runtime/channel.hpp"

namespace muon::mpi {

// The root channel over a duplicate of the caller's communicator. If `finalize`, its shutdown()
// ends MPI. Collective.
std::shared_ptr<Channel> open_root_channel(MPI_Comm communicator, const ChannelOptions& options,
                                           bool finalize);

}  // namespace muon::mpi
