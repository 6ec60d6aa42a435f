#pragma once

#include <pybind11/pybind11.h>

#include "crossdock/endpoint.h"

namespace crossdock::python {

namespace py = pybind11;

/// The bytes of a torch tensor, a buffer or a DLPack object, in storage order. Throws if it has gaps.
Memory memory_of(const py::handle& tensor);

/// "cpu", "pinned", "cuda", "cuda:N" or a torch.device.
Place place_of(const py::handle& device);

/// None, False, an event or a stream.
After after_of(const py::handle& after);

}  // namespace crossdock::python
