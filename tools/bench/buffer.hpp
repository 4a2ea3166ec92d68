// Floats in the memory of a mesh's device.
#pragma once

#include <muon.h>

#include <cstddef>
#include <vector>

namespace bench {

class Buffer {
 public:
  Buffer(const muon_mesh_info& mesh, std::vector<float> values);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  [[nodiscard]] void* data() { return on_gpu_ != nullptr ? on_gpu_ : on_host_.data(); }
  [[nodiscard]] std::vector<float> read() const;

 private:
  size_t count_;
  std::vector<float> on_host_;
  void* on_gpu_ = nullptr;
};

}  // namespace bench
