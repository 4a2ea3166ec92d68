#pragma once

#include <memory>

#include "src/runtime/channel.hpp"
#include "src/runtime/device.hpp"

namespace muon {

// Lets a transport of host memory serve a GPU, by copying through the host. Its calls block.
std::shared_ptr<Channel> stage_through_host(std::shared_ptr<Channel> channel,
                                            std::shared_ptr<Device> device);

}  // namespace muon
