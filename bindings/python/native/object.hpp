#pragma once

#include <Python.h>

#include <memory>

namespace meshmuon {

struct DropReference {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};

// An owned reference. It may be dropped only with the GIL held.
using Object = std::unique_ptr<PyObject, DropReference>;

}  // namespace meshmuon
