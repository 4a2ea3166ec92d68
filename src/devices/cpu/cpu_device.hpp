#pragma once

#include <memory>
#include <string>

#include "src/runtime/device.hpp"

namespace muon {

std::shared_ptr<Device> open_cpu_device(const DeviceOptions& options);

// One line on the kernels in use, the others that this machine could run, and the default threads.
// Throws if the device could not be opened.
std::string describe_cpu_device();

}  // namespace muon
