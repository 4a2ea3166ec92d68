// Log lines, which go to the mesh's callback and, if MUON_LOG asks, to standard error.
#pragma once

#include <muon.h>

#include <string>

#include "src/base/text.hpp"

namespace muon {

class Log {
 public:
  Log() = default;
  Log(muon_log_fn callback, void* user);

  [[nodiscard]] bool wants(int32_t level) const {
    return callback_ != nullptr || level <= printed_;
  }

  template <typename... Parts>
  void write(int32_t level, const Parts&... parts) const {
    if (wants(level)) emit(level, concat(parts...));
  }

 private:
  void emit(int32_t level, const std::string& line) const;

  muon_log_fn callback_ = nullptr;
  void* user_ = nullptr;
  int32_t printed_ = 0;
};

}  // namespace muon
