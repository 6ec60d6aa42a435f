#pragma once

// The DLPack exchange format, both ways.

#include <pybind11/pybind11.h>

#include "bindings/python/descriptions.h"
#include "crossdock/memory.h"

namespace crossdock::python {

namespace py = pybind11;

/// A tensor's memory and type.
struct Strided {
  Memory memory;
  TensorType type;
};

/// Takes over a capsule from `__dlpack__`. The length is left to the caller.
Strided from_capsule(const py::handle& capsule);

/// A one-dimensional tensor of uint8.
py::object to_capsule(const Memory& memory, bool versioned);
py::tuple dlpack_device(Place place);

}  // namespace crossdock::python
