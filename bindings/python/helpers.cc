#include "bindings/python/helpers.h"

namespace crossdock::python {
namespace {

Helpers import_helpers() {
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

}  // namespace

const Helpers& helpers() {
  // Guarded by the GIL. An import may give that up, so a static's own lock could deadlock.
  static constinit std::optional<Helpers> all;
  if (!all) all = import_helpers();
  return *all;
}

std::optional<TorchFacts> TorchFacts::of(const py::handle& object) {
  const auto facts =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(helpers().describe_torch.ptr(), object.ptr()));
  if (!facts) throw py::error_already_set();
  if (facts.is_none()) return {};
  PyObject* const* item = PySequence_Fast_ITEMS(facts.ptr());
  return TorchFacts{facts, item[0], item[1], item[2], item[3], item[4], item[5], item[6], item[7]};
}

}  // namespace crossdock::python
