#pragma once

// The Python functions that the extension calls. All but numpy's class are in python/crossdock/_runtime/.

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "crossdock/span.h"

namespace crossdock::python {

namespace py = pybind11;

struct Runtime {
  py::handle ndarray;
  // From arguments.py, devices.py and tensors.py.
  py::handle as_int64;
  py::handle capsule_of;
  py::handle current_stream;
  py::handle describe_torch;
  py::handle parse_device;
  // From storages.py.
  py::handle find_fields;
  py::handle guards;
  py::handle source_of;
  py::handle undo_refused_resize;
};

Runtime import_runtime();

/// Imports the functions on the first call.
inline const Runtime& runtime() {
  // The GIL guards the variable. An import may release the GIL, so a static initializer's lock could deadlock.
  static constinit std::optional<Runtime> imported;
  if (!imported) [[unlikely]]
    imported = import_runtime();
  return *imported;
}

/// The result of `describe_torch`, which has checked the tensor.
struct TorchTensorInfo {
  /// Returns nothing if the object is not a torch tensor.
  static std::optional<TorchTensorInfo> of(const py::handle& object);

  py::object tuple;  ///< Owns the other fields.
  py::handle address;
  py::handle kind;
  py::handle device;
  py::handle item_bytes;
  py::handle shape;
  py::handle strides;  ///< Counted in items, not bytes.
  py::handle dtype;
  py::handle storage;
};

/// Converts a torch tensor's tuples of sizes and strides. The strides are multiplied by `item_bytes`.
std::vector<Axis> torch_axes(const py::handle& shape, const py::handle& strides, std::uint64_t item_bytes);

}  // namespace crossdock::python
