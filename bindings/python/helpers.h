#pragma once

// The Python code that the extension calls, looked up once.

#include <pybind11/pybind11.h>

#include <optional>

namespace crossdock::python {

namespace py = pybind11;

struct Helpers {
  py::handle ndarray;
  // From arguments.py, devices.py and tensors.py in python/crossdock/_runtime/.
  py::handle as_int64;
  py::handle capsule_of;
  py::handle current_stream;
  py::handle describe_torch;
  py::handle parse_device;
  // From python/crossdock/_runtime/storages.py.
  py::handle find_fields;
  py::handle guards;
  py::handle source_of;
  py::handle undo_refused_resize;
};

const Helpers& helpers();

/// What `describe_torch` says of a tensor that has passed its checks.
struct TorchFacts {
  /// Nothing if the object is not a torch tensor.
  static std::optional<TorchFacts> of(const py::handle& object);

  py::object tuple;  ///< Owns the rest.
  py::handle address;
  py::handle kind;
  py::handle device;
  py::handle item_bytes;
  py::handle shape;
  py::handle strides;  ///< In items.
  py::handle dtype;
  py::handle storage;
};

}  // namespace crossdock::python
