#include "bindings/python/tensors.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "bindings/python/convert.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

py::object helper(const char* name) {
  static const py::handle helpers = py::module_::import("crossdock._tensors").release();
  return helpers.attr(name);
}

Place place_from(const py::handle& kind, const py::handle& device) {
  return {static_cast<MemoryKind>(kind.cast<int>()), device.cast<int>()};
}

// Dense means that some order of the axes is row-major.
Memory densely(Strided tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  tensor.memory.nbytes = tensor.item_bytes;
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    tensor.memory.nbytes *= static_cast<std::uint64_t>(tensor.shape[axis]);
    if (!tensor.strides.empty() && tensor.shape[axis] > 1) axes.emplace_back(tensor.strides[axis], tensor.shape[axis]);
  }
  std::ranges::sort(axes);
  auto expected = static_cast<std::int64_t>(tensor.item_bytes);
  for (const auto& [stride, length] : axes) {
    if (stride != expected && tensor.memory.nbytes > 0) {
      throw py::value_error(
          "the tensor has gaps, repeats or a reversed axis; make it contiguous, or register the whole and name the "
          "part with blocks()");
    }
    expected *= length;
  }
  return std::move(tensor.memory);
}

Strided from_buffer(const py::handle& object) {
  auto view = std::make_unique<Py_buffer>();
  // Without a format, so that numpy lends types that it has no format for.
  if (PyObject_GetBuffer(object.ptr(), view.get(), PyBUF_STRIDES) != 0) throw py::error_already_set();
  Strided found{{.data = view->buf, .read_only = view->readonly != 0}, static_cast<std::uint64_t>(view->itemsize)};
  if (view->shape) found.shape.assign(view->shape, view->shape + view->ndim);
  if (view->strides) found.strides.assign(view->strides, view->strides + view->ndim);
  found.memory.keeper = released_with_gil(view.release(), [](void* pointer) {
    const std::unique_ptr<Py_buffer> finished(static_cast<Py_buffer*>(pointer));
    PyBuffer_Release(finished.get());
  });
  return found;
}

Strided from_torch(const py::tuple& facts) {
  const auto item_bytes = facts[3].cast<std::int64_t>();
  Strided found{{.data = os::pointer(facts[0].cast<std::uint64_t>()),
                 .place = place_from(facts[1], facts[2]),
                 .keeper = keep_alive(facts[6])},
                static_cast<std::uint64_t>(item_bytes),
                facts[4].cast<std::vector<std::int64_t>>(),
                facts[5].cast<std::vector<std::int64_t>>()};
  for (std::int64_t& stride : found.strides) stride *= item_bytes;
  return found;
}

void* torchs_current_stream(int device) { return os::pointer(helper("current_stream")(device).cast<std::uint64_t>()); }

}  // namespace

Memory memory_of(const py::handle& tensor) {
  if (const auto* region = unbox<PyRegion>(tensor)) return region->region().memory();
  if (PyObject_CheckBuffer(tensor.ptr()) != 0) {
    if (py::getattr(py::getattr(tensor, "dtype", py::none()), "hasobject", py::none()).is(py::bool_(true))) {
      throw py::type_error("the array holds Python objects, whose bytes mean nothing to another process");
    }
    return densely(from_buffer(tensor));
  }
  if (const py::object facts = helper("describe_torch")(tensor); !facts.is_none()) return densely(from_torch(facts));
  if (py::hasattr(tensor, "__dlpack__")) return densely(from_capsule(helper("capsule_of")(tensor)));
  throw py::type_error(cat("expected a span, a tensor or a buffer of this process, not ", type_name(tensor)));
}

Place place_of(const py::handle& device) {
  const py::tuple parts = helper("parse_device")(device);
  return place_from(parts[0], parts[1]);
}

After after_of(const py::handle& after) {
  if (after.is_none()) return {.current_stream = torchs_current_stream};
  if (after.ptr() == Py_False) return {};
  if (py::hasattr(after, "cuda_event")) {
    // An event that was never recorded has no handle, and nothing to wait for.
    const auto event = after.attr("cuda_event").cast<std::uint64_t>();
    if (event == 0) return {};
    return {.event = {keep_alive(py::reinterpret_borrow<py::object>(after)), os::pointer(event)}};
  }
  if (py::hasattr(after, "cuda_stream")) {
    void* stream = os::pointer(after.attr("cuda_stream").cast<std::uint64_t>());
    return {.stream = {{stream, after.attr("device").attr("index").cast<int>()}}};
  }
  throw py::type_error(cat("after must be None, False, or a CUDA event or stream of torch's, not ", type_name(after)));
}

}  // namespace crossdock::python
