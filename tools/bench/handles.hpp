// The C API's statuses as exceptions, and its handles as owners.
#pragma once

#include <muon.h>

#include <memory>
#include <stdexcept>

namespace bench {

inline void check(muon_status status) {
  if (status != MUON_OK) throw std::runtime_error(muon_last_error());
}

template <typename Struct>
Struct initial(muon_status (*init)(Struct*, size_t)) {
  Struct value;
  check(init(&value, sizeof value));
  return value;
}

struct Destroy {
  void operator()(muon_mesh* mesh) const { muon_mesh_destroy(mesh); }
  void operator()(muon_optimizer* optimizer) const { muon_optimizer_destroy(optimizer); }
  void operator()(muon_bucket* bucket) const { muon_bucket_destroy(bucket); }
  void operator()(muon_request* request) const { muon_request_destroy(request); }
};

template <typename Object>
using Handle = std::unique_ptr<Object, Destroy>;

}  // namespace bench
