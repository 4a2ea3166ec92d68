// The transfers of the mock of NCCL. As in the real one, a send does not end before it is received,
// a transfer with a missing peer never ends, and a connection takes memory when it is first used.
#include <algorithm>
#include <utility>

#include "kernels/common/dtype.hpp"
#include "src/base/environment.hpp"
#include "tests/cuda/mocks/nccl.hpp"

namespace mocks::nccl {

using Bytes = std::vector<std::byte>;

enum class Kind { kSend, kReceive, kAllReduce, kAllGather, kReduceScatter, kBroadcast, kReduce };

// What all ranks of a collective must agree on.
struct Signature {
  Kind kind;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int other = 0;  // The root, or the peer.

  bool operator==(const Signature&) const = default;

  [[nodiscard]] size_t bytes() const {
    if (type == ncclUint8) return count;
    if (type == ncclFloat64) return count * 8;
    return count * (type == ncclFloat32 ? 4 : 2);
  }
};

struct Letter {
  Bytes data;
  bool delivered = false;
};

struct Gathering {
  Signature signature;
  std::map<int, Bytes> inputs;
};

namespace {

// From this size on, an all-reduce or all-gather goes round the ring.
constexpr size_t kRingBytes = 4096;

struct Transfer {
  Signature signature;
  const void* source;
  void* target;
  // Its progress in one run.
  bool started = false;
  bool finished = false;
  std::shared_ptr<Letter> letter;
  std::shared_ptr<Gathering> gathering;
};

struct Group {
  int depth = 0;
  std::shared_ptr<Member> member;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  ncclResult_t error = ncclSuccess;
};

thread_local Group group;

Bytes read(const void* source, size_t bytes) {
  Machine::get().access(source, bytes, false);
  return {static_cast<const std::byte*>(source), static_cast<const std::byte*>(source) + bytes};
}

void write(void* target, const Bytes& data) {
  Machine::get().access(target, data.size(), true);
  std::ranges::copy(data, static_cast<std::byte*>(target));
}

// Part `part` of every rank's input, reduced in rank order and rounded at each rank.
Bytes reduce(const Gathering& gathering, size_t part) {
  const Signature& signature = gathering.signature;
  const auto combine = [&](auto left, auto right) {
    return signature.reduction == ncclMax ? std::max(left, right) : left + right;
  };
  muon::Dtype dtype = muon::Dtype::kF32;
  if (signature.type == ncclBfloat16) dtype = muon::Dtype::kBf16;
  if (signature.type == ncclFloat16) dtype = muon::Dtype::kF16;
  Bytes total;
  for (const auto& [rank, input] : gathering.inputs) {
    const std::byte* own = input.data() + part * signature.bytes();
    if (rank == 0) total.assign(own, own + signature.bytes());
    for (size_t i = 0; rank > 0 && i < signature.count; ++i) {
      if (signature.type == ncclFloat64) {
        double& sum = reinterpret_cast<double*>(total.data())[i];
        sum = combine(sum, reinterpret_cast<const double*>(own)[i]);
      } else {
        muon::store_element(
            total.data(), dtype, i,
            combine(muon::load_element(total.data(), dtype, i), muon::load_element(own, dtype, i)));
      }
    }
  }
  return total;
}

mocks::Traffic traffic_of(const Member& member, const Signature& signature) {
  const auto bytes = static_cast<int64_t>(signature.bytes());
  const int size = member.world->size;
  const auto unless_root = [&](int offset) {
    return (member.rank + offset + size) % size == signature.other ? 0 : bytes;
  };
  switch (signature.kind) {
    case Kind::kSend:
      return {bytes, 0};
    case Kind::kReceive:
      return {0, bytes};
    case Kind::kBroadcast:
      return {unless_root(1), unless_root(0)};
    case Kind::kReduce:
      return {unless_root(0), unless_root(-1)};
    case Kind::kAllReduce:
      return {2 * bytes * (size - 1) / size, 2 * bytes * (size - 1) / size};
    case Kind::kAllGather:
    case Kind::kReduceScatter:
      break;
  }
  return {bytes * (size - 1), bytes * (size - 1)};
}

void start(Member& member, Transfer& transfer) {
  const Signature& signature = transfer.signature;
  World& world = *member.world;
  const mocks::Traffic traffic = traffic_of(member, signature);
  Machine::get().traffic[member.gpu].sent += traffic.sent;
  Machine::get().traffic[member.gpu].received += traffic.received;
  if (signature.kind == Kind::kReceive) return;
  if (signature.kind == Kind::kSend) {
    transfer.letter = std::make_shared<Letter>(Letter{read(transfer.source, signature.bytes())});
    world.letters[{member.rank, signature.other}].push_back(transfer.letter);
    return;
  }
  const int64_t number = member.collectives++;
  std::shared_ptr<Gathering>& gathering = world.gatherings[number];
  if (!gathering) gathering = std::make_shared<Gathering>(Gathering{signature});
  transfer.gathering = gathering;
  if (gathering->signature != signature) {
    refuse("ranks disagree about a collective");
    return;
  }
  const size_t parts = signature.kind == Kind::kReduceScatter ? world.size : 1;
  const bool gives = signature.kind != Kind::kBroadcast || member.rank == signature.other;
  gathering->inputs[member.rank] = read(transfer.source, gives ? parts * signature.bytes() : 0);
  if (std::ssize(gathering->inputs) == world.size) world.gatherings.erase(number);
}

bool receive(const Member& member, const Transfer& transfer) {
  auto& letters = member.world->letters[{transfer.signature.other, member.rank}];
  if (letters.empty()) return false;
  const std::shared_ptr<Letter> letter = letters.front();
  letters.pop_front();
  letter->delivered = true;
  if (letter->data.size() == transfer.signature.bytes()) {
    write(transfer.target, letter->data);
  } else {
    refuse("the two ends disagree about a message's size");
  }
  return true;
}

bool try_finish(const Member& member, const Transfer& transfer) {
  const Kind kind = transfer.signature.kind;
  if (kind == Kind::kSend) return transfer.letter->delivered;
  if (kind == Kind::kReceive) return receive(member, transfer);
  const Gathering& gathering = *transfer.gathering;
  if (std::ssize(gathering.inputs) < member.world->size) return false;
  if (kind == Kind::kAllGather) {
    Bytes all;
    for (const auto& [rank, input] : gathering.inputs)
      all.insert(all.end(), input.begin(), input.end());
    write(transfer.target, all);
  } else if (kind == Kind::kBroadcast) {
    write(transfer.target, gathering.inputs.at(transfer.signature.other));
  } else if (kind != Kind::kReduce || member.rank == transfer.signature.other) {
    write(transfer.target, reduce(gathering, kind == Kind::kReduceScatter ? member.rank : 0));
  }
  return true;
}

// False if there is no memory for a connection that the transfer needs.
bool connect(Member& member, const Signature& signature) {
  const World& world = *member.world;
  const bool by_size = signature.kind == Kind::kAllReduce || signature.kind == Kind::kAllGather;
  std::pair connection{by_size && signature.bytes() < kRingBytes ? Path::kTree : Path::kRing,
                       world.gpus.at((member.rank + 1) % world.size)};
  if (signature.kind == Kind::kSend) connection = {Path::kSend, world.gpus.at(signature.other)};
  if (signature.kind == Kind::kReceive)
    connection = {Path::kReceive, world.gpus.at(signature.other)};
  if (member.resources->connections.contains(connection)) return true;
  if (Machine::get().memory_full) return false;
  member.resources->connections.insert(connection);
  ++Machine::get().counters.allocations;
  ++Machine::get().counters.connections;
  return true;
}

void register_in_graph(const Transfer& transfer, int size) {
  Machine& machine = Machine::get();
  if (machine.nccl_version >= NCCL_VERSION(2, 29, 2) ||
      muon::environment("NCCL_GRAPH_REGISTER") == "0")
    return;
  const Kind kind = transfer.signature.kind;
  const auto check = [&](const void* buffer, int parts) {
    const auto [base, bytes] = machine.mapping_of(buffer);
    if (base != nullptr &&
        static_cast<const std::byte*>(buffer) + parts * transfer.signature.bytes() > base + bytes) {
      refuse("a captured buffer that is mapped from several allocations");
    }
  };
  check(transfer.source, kind == Kind::kReduceScatter ? size : 1);
  check(transfer.target, kind == Kind::kAllGather ? size : 1);
}

ncclResult_t enqueue(const Group& ended) {
  Machine& machine = Machine::get();
  Member& owner = *ended.member;
  for (const Transfer& transfer : ended.transfers) {
    if (!connect(owner, transfer.signature)) return ncclUnhandledCudaError;
  }
  // NCCL makes its own GPU current.
  const int context = std::exchange(Machine::context(), owner.gpu);
  cudaStream_t stream = machine.resolve(ended.stream);
  if (stream == nullptr) return ncclUnhandledCudaError;
  Nodes& last_kernel = owner.resources->last_kernel;
  if (stream->capture) {
    stream->capture->retained.push_back(owner.graphs);
    for (const Transfer& transfer : ended.transfers) register_in_graph(transfer, owner.world->size);
  } else {
    stream->tail.insert(stream->tail.end(), last_kernel.begin(), last_kernel.end());
  }
  machine.enqueue(stream, "an NCCL group",
                  [member = ended.member, all = ended.transfers]() mutable {
                    if (member->resources->aborted) return true;
                    if (member->broken()) return false;
                    for (Transfer& transfer : all) {
                      if (!std::exchange(transfer.started, true)) start(*member, transfer);
                    }
                    for (Transfer& transfer : all) {
                      // Sends that overlap a receive show as a race.
                      if (transfer.signature.kind == Kind::kReceive) Machine::get().next_actor();
                      if (!transfer.finished) transfer.finished = try_finish(*member, transfer);
                    }
                    return std::ranges::all_of(all, &Transfer::finished);
                  });
  if (!stream->capture) last_kernel = stream->tail;
  ++owner.transfers;
  Machine::context() = context;
  return ncclSuccess;
}

ncclResult_t end_group(Call& call) {
  if (group.depth == 0) return refuse("a group ended that was not started");
  if (--group.depth > 0) return ncclSuccess;
  Group ended = std::exchange(group, {});
  if (ended.error != ncclSuccess || ended.transfers.empty()) return ended.error;
  if (Machine::get().fails()) return ncclSystemError;
  return launch(call, *ended.member, [ended] { return enqueue(ended); });
}

// Buffers may overlap only in the one way that NCCL calls in place.
bool overlaps_wrongly(const Member& member, const Transfer& transfer) {
  if (transfer.source == nullptr || transfer.target == nullptr) return false;
  const Kind kind = transfer.signature.kind;
  const auto part = static_cast<ptrdiff_t>(transfer.signature.bytes());
  const ptrdiff_t all = part * member.world->size;
  const auto distance = static_cast<ptrdiff_t>(reinterpret_cast<uintptr_t>(transfer.target) -
                                               reinterpret_cast<uintptr_t>(transfer.source));
  ptrdiff_t in_place = 0;
  if (kind == Kind::kAllGather) in_place = -part * member.rank;
  if (kind == Kind::kReduceScatter) in_place = part * member.rank;
  return distance != in_place && distance < (kind == Kind::kReduceScatter ? all : part) &&
         -distance < (kind == Kind::kAllGather ? all : part);
}

ncclResult_t admit(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer) {
  const std::shared_ptr<Member> member = member_of(comm);
  if (!member) return ncclInvalidArgument;
  if (const ncclResult_t state = ensure_ready(*member); state != ncclSuccess) return state;
  if (member->finalized) return refuse("a call after ncclCommFinalize");
  if (transfer.signature.other < 0 || transfer.signature.other >= member->world->size) {
    return refuse("a rank out of range");
  }
  if (overlaps_wrongly(*member, transfer)) return refuse("buffers that overlap, but not in place");
  if (group.member && (group.member != member || group.stream != stream)) {
    return refuse("a group over several communicators or streams, which is not modelled");
  }
  if (Machine::get().fails()) return ncclInternalError;
  group.member = member;
  group.stream = stream;
  group.transfers.push_back(transfer);
  return ncclSuccess;
}

ncclResult_t add(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer) {
  Call call;
  ++group.depth;
  const ncclResult_t admitted = admit(comm, stream, transfer);
  if (admitted != ncclSuccess) group.error = admitted;
  const ncclResult_t ended = end_group(call);
  return admitted != ncclSuccess ? admitted : ended;
}

}  // namespace
}  // namespace mocks::nccl

using namespace mocks::nccl;

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  mocks::Call call;
  return end_group(call);
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Kind::kSend, count, type, ncclSum, peer}, source, nullptr});
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {{Kind::kReceive, count, type, ncclSum, peer}, nullptr, target});
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Kind::kAllReduce, count, type, reduction}, source, target});
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Kind::kAllGather, count, type}, source, target});
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Kind::kReduceScatter, count, type, reduction}, source, target});
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Kind::kBroadcast, count, type, ncclSum, root}, source, target});
}

ncclResult_t ncclReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                        ncclRedOp_t reduction, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {{Kind::kReduce, count, type, reduction, root}, source, target});
}
