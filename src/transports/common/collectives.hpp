// Collectives built on a channel's exchange(). Sums run in rank order whatever the count, so every
// rank, transport and algorithm gives the same bits.
#pragma once

#include <vector>

#include "src/runtime/channel.hpp"
#include "src/transports/common/host_buffer.hpp"

namespace muon {

class HostCollectives {
 public:
  explicit HostCollectives(Channel& channel) : channel_(channel) {}

  void run(const Collective& collective);

 private:
  class Segments;

  void reduce_everywhere(const Collective& collective);
  void reduce_to_holders(const Collective& collective, const Segments& segments);
  void scatter_from(int32_t root, const Segments& segments);
  void gather_to(int32_t root, const Segments& segments);
  void share(const Segments& segments, int32_t except);

  void send(int32_t peer, std::span<std::byte> bytes);
  void receive(int32_t peer, std::span<std::byte> bytes);
  void flush();
  void flush_and_reduce(const Collective& collective, std::span<std::byte> own);

  Channel& channel_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::vector<const std::byte*> sources_;
  HostBuffer scratch_;
};

}  // namespace muon
