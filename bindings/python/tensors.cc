#include "bindings/python/tensors.h"

#include <pybind11/numpy.h>

#include "bindings/python/convert.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "bindings/python/runtime.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

template <class Value>
std::shared_ptr<void> deleted_with_gil(std::unique_ptr<Value> value) {
  return released_with_gil(value.release(), [](void* pointer) { delete static_cast<Value*>(pointer); });
}

Place place_from(const py::handle& kind, const py::handle& device) {
  return {static_cast<MemoryKind>(kind.cast<int>()), device.cast<int>()};
}

DescribedMemory require_dense(StridedMemory tensor) {
  const std::optional<std::uint64_t> nbytes = tensor.type.dense_bytes();
  if (!nbytes) {
    throw py::value_error(
        "the tensor has gaps, repeats or a reversed axis; make it contiguous, or register the whole and name the "
        "part with blocks()");
  }
  tensor.memory.nbytes = *nbytes;
  return {std::move(tensor.memory), *nbytes == 0 ? std::string() : description_of(tensor.type)};
}

// Returns the dtype's name, such as "int32", from numpy's letter for its kind. The name is empty unless it is a number.
std::string number_name(char kind, std::size_t item_bytes) {
  static constexpr std::string_view kKinds = "iufc";
  static constexpr std::array<std::string_view, kKinds.size()> kNames{"int", "uint", "float", "complex"};
  if (kind == 'b') return "bool";
  const std::size_t index = kKinds.find(kind);
  return index == std::string_view::npos ? std::string() : std::string(kNames[index]) + std::to_string(8 * item_bytes);
}

std::string dtype_of(const py::dtype& type) {
  constexpr int kLastBuiltIn = 23;
  constexpr std::uint64_t kHasObjects = 1;
  if ((type.flags() & kHasObjects) != 0) {
    throw py::type_error("the array holds Python objects, whose bytes mean nothing to another process");
  }
  if (type.num() <= kLastBuiltIn && type.byteorder() != '>') {
    std::string name = number_name(type.kind(), static_cast<std::size_t>(type.itemsize()));
    if (!name.empty()) return name;
  }
  return py::str(type);
}

// A buffer gives its type as a format of Python's `struct` module.
std::string dtype_of(const Py_buffer& view) {
  static constexpr std::string_view kCodes = "?bhilqnBHILQNcefd";
  static constexpr std::string_view kKinds = "biiiiiiuuuuuuufff";
  const auto item_bytes = static_cast<std::size_t>(view.itemsize);
  std::string_view format = view.format ? view.format : "B";
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  if (format == "O")
    throw py::type_error("the buffer holds Python objects, whose bytes mean nothing to another process");
  if (format == "Zf" || format == "Zd") return number_name('c', item_bytes);
  const std::size_t index = format.size() == 1 ? kCodes.find(format[0]) : std::string_view::npos;
  return index == std::string_view::npos ? std::string(format) : number_name(kKinds[index], item_bytes);
}

StridedMemory from_buffer(const py::handle& object) {
  // Don't ask an array for its format, because numpy has none for some dtypes.
  const bool is_array = py::isinstance<py::array>(object);
  auto hold = std::make_unique<BufferHold>(object, is_array ? PyBUF_STRIDES : PyBUF_RECORDS_RO);
  const Py_buffer& view = hold->view();
  StridedMemory found{{.data = view.buf, .read_only = view.readonly != 0},
                      {is_array ? dtype_of(py::reinterpret_borrow<py::array>(object).dtype()) : dtype_of(view),
                       static_cast<std::uint64_t>(view.itemsize)}};
  for (int axis = 0; view.shape && axis < view.ndim; ++axis) {
    found.type.axes.push_back({static_cast<std::uint64_t>(view.shape[axis]),
                               view.strides ? static_cast<std::uint64_t>(view.strides[axis]) : 0});
  }
  if (!view.strides) found.type.make_row_major();
  found.memory.keeper = deleted_with_gil(std::move(hold));
  return found;
}

StridedMemory from_torch(const py::handle& tensor, const TorchTensorInfo& info) {
  StridedMemory found{{.data = os::pointer(info.address.cast<std::uint64_t>()),
                       .place = place_from(info.kind, info.device),
                       .keeper = deleted_with_gil(std::make_unique<TorchHold>(tensor, info))},
                      {info.dtype.cast<std::string>(), info.item_bytes.cast<std::uint64_t>()}};
  found.type.axes = torch_axes(info.shape, info.strides, found.type.item_bytes);
  return found;
}

/// Keeps a registered tensor's memory alive. It ends the hold too, because a closed region's spans may live on.
struct Registration {
  ~Registration() { registered->hold.reset(); }

  std::shared_ptr<RegisteredTensor> registered;
  std::shared_ptr<void> memory;
};

}  // namespace

DescribedMemory memory_of(const py::handle& tensor) {
  if (PyObject_CheckBuffer(tensor.ptr()) != 0) return require_dense(from_buffer(tensor));
  if (const auto info = TorchTensorInfo::of(tensor)) return require_dense(from_torch(tensor, *info));
  if (py::hasattr(tensor, "__dlpack__")) return require_dense(from_capsule(runtime().capsule_of(tensor)));
  throw py::type_error(fmt::format("expected a span, a tensor or a buffer of this process, not {}", type_name(tensor)));
}

std::pair<Memory, std::shared_ptr<const RegisteredTensor>> prepare_to_register(const py::handle& tensor) {
  if (const auto* region = unbox<PyRegion>(tensor)) {
    require_in_place(region->registered.get());
    return {region->region().memory(), region->registered};
  }
  auto [memory, description] = memory_of(tensor);
  const py::object source = runtime().source_of(tensor);
  const auto info = TorchTensorInfo::of(source);
  if (!info && description.empty()) return {std::move(memory), nullptr};
  const auto registered = std::make_shared<RegisteredTensor>(std::move(description));
  if (info) {
    if (os::pointer(info->address.cast<std::uint64_t>()) != memory.data) throw_moved();
    registered->hold.emplace(source, *info);
    memory.keeper = deleted_with_gil(std::make_unique<Registration>(registered, std::move(memory.keeper)));
  }
  return {std::move(memory), registered};
}

void throw_moved() {
  throw py::value_error(
      "the registered tensor now has other memory, as after module.to(), set_() or an assignment to .data; close its "
      "region and register it again");
}

Place place_of(const py::handle& device) {
  const py::tuple parts = runtime().parse_device(device);
  return place_from(parts[0], parts[1]);
}

void* torch_current_stream(int device) { return os::pointer(runtime().current_stream(device).cast<std::uint64_t>()); }

After after_of(const py::handle& after) {
  if (after.is_none()) return {.current_stream = torch_current_stream};
  if (after.ptr() == Py_False) return {};
  if (py::isinstance<After>(after)) return after.cast<After>();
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
  throw py::type_error(
      fmt::format("after must be None, False, or a CUDA event or stream of torch's, not {}", type_name(after)));
}

}  // namespace crossdock::python
