#pragma once

#include <memory>
#include <vector>

#include "src/runtime/channel.hpp"

namespace muon {

// The root channels of `options.size` ranks in this process, in rank order.
std::vector<std::shared_ptr<Channel>> open_thread_channels(const ChannelOptions& options);

}  // namespace muon
