#include "bindings/python/runtime.h"

namespace crossdock::python {

Runtime import_runtime() {
  const auto from = [](const char* module, const char* name) {
    return py::object(py::module_::import(module).attr(name)).release();
  };
  const char* tensors = "crossdock._runtime.tensors";
  const char* arguments = "crossdock._runtime.arguments";
  const char* devices = "crossdock._runtime.devices";
  const char* storages = "crossdock._runtime.storages";
  return {from("numpy", "ndarray"),        from(arguments, "as_int64"),
          from(tensors, "capsule_of"),     from(devices, "current_stream"),
          from(tensors, "describe_torch"), from(devices, "parse_device"),
          from(storages, "find_fields"),   from(storages, "GUARDS"),
          from(storages, "source_of"),     from(storages, "undo_refused_resize")};
}

std::optional<TorchTensorInfo> TorchTensorInfo::of(const py::handle& object) {
  const auto info =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(runtime().describe_torch.ptr(), object.ptr()));
  if (!info) throw py::error_already_set();
  if (info.is_none()) return {};
  PyObject* const* item = PySequence_Fast_ITEMS(info.ptr());
  return TorchTensorInfo{info, item[0], item[1], item[2], item[3], item[4], item[5], item[6], item[7]};
}

std::vector<Axis> torch_axes(const py::handle& shape, const py::handle& strides, std::uint64_t item_bytes) {
  const auto item = [](const py::handle& tuple, Py_ssize_t axis) {
    return py::handle(PyTuple_GET_ITEM(tuple.ptr(), axis)).cast<std::uint64_t>();
  };
  std::vector<Axis> axes;
  for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(shape.ptr()); ++axis) {
    axes.push_back({item(shape, axis), item(strides, axis) * item_bytes});
  }
  return axes;
}

}  // namespace crossdock::python
