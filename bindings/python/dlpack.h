#pragma once

// Imports and exports tensors through DLPack capsules.

#include <pybind11/pybind11.h>

#include "bindings/python/descriptions.h"
#include "crossdock/memory.h"

namespace crossdock::python {

namespace py = pybind11;

/// A tensor's memory and type.
struct StridedMemory {
  Memory memory;
  TensorType type;
};

/// Takes ownership of the tensor in a capsule from `__dlpack__`. The caller must set `memory.nbytes`.
StridedMemory from_capsule(const py::handle& capsule);

/// Exports the memory as a one-dimensional tensor of uint8.
py::object to_capsule(const Memory& memory, bool versioned);
/// Returns the result of `__dlpack_device__`.
py::tuple dlpack_device(Place place);

}  // namespace crossdock::python
