// The MPI plugin's entry: starts MPI if asked to, and checks what the caller hands over.
#include "src/runtime/plugin.hpp"

#include <mpi.h>

#include <atomic>

#include "src/transports/mpi/identity.hpp"
#include "src/transports/mpi/library.hpp"
#include "src/transports/mpi/mpi_channel.hpp"

namespace muon::mpi {
namespace {

// Makes one of the caller's communicators return errors for a while, and then restores its handler.
class ErrorsReturn {
 public:
  explicit ErrorsReturn(MPI_Comm communicator) : communicator_(communicator) {
    const Access access;
    expect_success(MPI_Comm_get_errhandler(communicator_, &handler_), "MPI_Comm_get_errhandler");
    MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  }

  ErrorsReturn(const ErrorsReturn&) = delete;
  ErrorsReturn& operator=(const ErrorsReturn&) = delete;

  ~ErrorsReturn() {
    const Access access;
    if (!access.running()) return;
    MPI_Comm_set_errhandler(communicator_, handler_);
    MPI_Errhandler_free(&handler_);
  }

 private:
  MPI_Comm communicator_;
  MPI_Errhandler handler_ = MPI_ERRHANDLER_NULL;
};

// Returns whether this call started MPI.
bool ensure_running(bool may_start) {
  const Access access;
  if (access.running()) return false;
  int ended = 0;
  MPI_Finalized(&ended);
  if (ended != 0) fail(MUON_ERROR_INVALID_STATE, "MPI has been finalised, and cannot start again");
  if (!may_start) {
    fail(MUON_ERROR_INVALID_STATE, "MPI has not been started; call MPI_Init_thread first, or use ",
         "MUON_TRANSPORT_MPI_WORLD");
  }
  int provided = 0;
  if (MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided) != MPI_SUCCESS) {
    fail(MUON_ERROR_UNAVAILABLE, "MPI_Init_thread failed");
  }
  return true;
}

MPI_Comm communicator_of(int32_t fortran_handle) {
  const Access access;
  // An invalid handle is reported on one of these two, which by default ends the process.
  const ErrorsReturn world(MPI_COMM_WORLD);
  const ErrorsReturn self(MPI_COMM_SELF);
  const MPI_Comm communicator = MPI_Comm_f2c(fortran_handle);
  int is_inter = 0;
  // Open MPI turns an unknown handle into a null pointer.
  if (communicator == MPI_Comm{} || communicator == MPI_COMM_NULL ||
      MPI_Comm_test_inter(communicator, &is_inter) != MPI_SUCCESS) {
    refuse("mpi_comm is ", fortran_handle, ", which is no communicator; pass MPI_Comm_c2f(comm)");
  }
  if (is_inter != 0) refuse("mpi_comm is an inter-communicator; merge it with MPI_Intercomm_merge");
  return communicator;
}

ChannelOptions place_in(MPI_Comm communicator, ChannelOptions options) {
  const Access access;
  expect_success(MPI_Comm_rank(communicator, &options.rank), "MPI_Comm_rank");
  expect_success(MPI_Comm_size(communicator, &options.size), "MPI_Comm_size");
  if (options.size > MUON_MAX_RANKS) {
    refuse("the communicator has ", options.size, " ranks, above the limit of ", +MUON_MAX_RANKS);
  }
  return options;
}

// Steps communicate from the library's threads. A single rank has nobody to communicate with.
void check_thread_level(const ChannelOptions& options) {
  int level = MPI_THREAD_SINGLE;
  {
    const Access access;
    MPI_Query_thread(&level);
  }
  if (options.size == 1 || level == MPI_THREAD_MULTIPLE) return;
  if (level < MPI_THREAD_SERIALIZED) {
    fail(MUON_ERROR_INVALID_STATE, "MPI was started with ",
         level == MPI_THREAD_SINGLE ? "MPI_THREAD_SINGLE" : "MPI_THREAD_FUNNELED",
         ", but the library calls it from its own threads; start it with MPI_Init_thread and ",
         "MPI_THREAD_MULTIPLE");
  }
  options.log.write(
      MUON_LOG_WARNING, "MPI was started with MPI_THREAD_SERIALIZED: make no MPI ",
      "call of your own while a step, a request or any call of the library is running");
}

std::shared_ptr<Channel> open_channel(const muon_mesh_desc& desc, const ChannelOptions& requested,
                                      const std::shared_ptr<Device>& /*device*/) {
  const std::string version = identify();
  const bool world = desc.transport == MUON_TRANSPORT_MPI_WORLD;
  // Not only the mesh that starts MPI ends it: that one may be refused, or destroyed and made
  // again.
  static std::atomic<bool> started_here = false;
  if (ensure_running(world)) started_here = true;
  const MPI_Comm communicator = world ? MPI_COMM_WORLD : communicator_of(desc.mpi_comm);
  const ErrorsReturn errors_return(communicator);
  const ChannelOptions options = place_in(communicator, requested);
  check_thread_level(options);
  options.log.write(MUON_LOG_INFO, "rank ", options.rank, " of ", options.size, " on ", version);
  return open_root_channel(communicator, options, world && started_here);
}

}  // namespace
}  // namespace muon::mpi

const muon::Plugin* muon_plugin_entry() {
  static constexpr muon::Plugin kPlugin{.describe = muon::mpi::identify,
                                        .open_channel = muon::mpi::open_channel};
  return &kPlugin;
}
