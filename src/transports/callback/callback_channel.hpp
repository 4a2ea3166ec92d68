#pragma once

#include <muon.h>

#include <memory>

#include "src/runtime/channel.hpp"

namespace muon {

// Calls `callbacks.release` when the last channel is gone, or before it throws.
std::shared_ptr<Channel> open_callback_channel(const muon_callbacks& callbacks,
                                               const ChannelOptions& options);

}  // namespace muon
