#pragma once

#include <Python.h>
#include <muon.h>

#include <array>
#include <deque>
#include <string>
#include <vector>

#include "dlpack.hpp"
#include "object.hpp"

namespace meshmuon {

// The muon_tensor array of one call, with a reference to every array that it points into.
// A method that fails sets a Python exception.
class TensorTable {
 public:
  // `names` gives each parameter's name, for messages. `exporter` is called with any array that is
  // neither a buffer nor a DLPack capsule, and returns one of those, or (buffer, muon_dtype).
  TensorTable(muon_device device, int32_t device_index, void* stream, PyObject* names,
              PyObject* exporter);

  // Borrows one array, unless it is None.
  void add(int32_t param, muon_role role, PyObject* array, bool writable);

  // Borrows a list that has an array or None for each parameter.
  void add_all(muon_role role, PyObject* arrays, bool writable);

  const muon_tensor* tensors() const { return tensors_.data(); }
  int32_t size() const { return static_cast<int32_t>(tensors_.size()); }

#ifndef SWIG
 private:
  struct Sizes {
    std::array<int64_t, MUON_MAX_DIMS> shape;
    std::array<int64_t, MUON_MAX_DIMS> strides;
  };

  const dlpack::ExchangeApi* exchange_api_of(PyTypeObject* type);
  bool borrow(PyObject* array, bool writable, muon_tensor& tensor);
  bool borrow_buffer(Object view, muon_dtype dtype, bool writable, muon_tensor& tensor);
  bool borrow_capsule(Object capsule, bool writable, muon_tensor& tensor);
  bool borrow_described(Object owner, const dlpack::Tensor& source, muon_tensor& tensor);
  bool refuse(PyObject* type, const muon_tensor& tensor, const std::string& fault) const;

  muon_device device_;
  int32_t device_index_;
  void* stream_;
  Object names_;
  Object exporter_;
  std::vector<muon_tensor> tensors_;
  std::vector<Object> borrowed_;
  std::deque<Sizes> sizes_;  // A deque never moves them.
  // The latest answer of exchange_api_of, since a list's arrays are mostly of one type.
  Object last_type_;
  const dlpack::ExchangeApi* last_api_ = nullptr;
#endif
};

}  // namespace meshmuon
