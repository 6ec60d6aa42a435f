#include "bindings/python/tensors.h"

#include <pybind11/numpy.h>

#include "bindings/python/convert.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/helpers.h"
#include "bindings/python/interpreter.h"
#include "bindings/python/objects.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

template <class Value>
std::shared_ptr<void> keeper_of(std::unique_ptr<Value> value) {
  return released_with_gil(value.release(), [](void* pointer) { delete static_cast<Value*>(pointer); });
}

Place place_from(const py::handle& kind, const py::handle& device) {
  return {static_cast<MemoryKind>(kind.cast<int>()), device.cast<int>()};
}

DescribedMemory densely(Strided tensor) {
  const std::optional<std::uint64_t> nbytes = tensor.type.dense_bytes();
  if (!nbytes) {
    throw py::value_error(
        "the tensor has gaps, repeats or a reversed axis; make it contiguous, or register the whole and name the "
        "part with blocks()");
  }
  tensor.memory.nbytes = *nbytes;
  return {std::move(tensor.memory), *nbytes == 0 ? std::string() : description_of(tensor.type)};
}

// A kind of number as numpy's letter, and its size, as numpy and torch name them. Empty for other kinds.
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

// From a format of the struct module.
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

Strided from_buffer(const py::handle& object) {
  // An array is asked for no format, since numpy has none for some of its types.
  const bool is_array = py::isinstance<py::array>(object);
  auto hold = std::make_unique<BufferHold>(object, is_array ? PyBUF_STRIDES : PyBUF_RECORDS_RO);
  const Py_buffer& view = hold->view();
  Strided found{{.data = view.buf, .read_only = view.readonly != 0},
                {is_array ? dtype_of(py::reinterpret_borrow<py::array>(object).dtype()) : dtype_of(view),
                 static_cast<std::uint64_t>(view.itemsize)}};
  for (int axis = 0; view.shape && axis < view.ndim; ++axis) {
    found.type.axes.push_back({static_cast<std::uint64_t>(view.shape[axis]),
                               view.strides ? static_cast<std::uint64_t>(view.strides[axis]) : 0});
  }
  if (!view.strides) found.type.make_row_major();
  found.memory.keeper = keeper_of(std::move(hold));
  return found;
}

Strided from_torch(const py::handle& tensor, const TorchFacts& facts) {
  Strided found{{.data = os::pointer(facts.address.cast<std::uint64_t>()),
                 .place = place_from(facts.kind, facts.device),
                 .keeper = keeper_of(std::make_unique<TorchHold>(tensor, facts))},
                {facts.dtype.cast<std::string>(), facts.item_bytes.cast<std::uint64_t>()}};
  for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(facts.shape.ptr()); ++axis) {
    found.type.axes.push_back(
        {py::handle(PyTuple_GET_ITEM(facts.shape.ptr(), axis)).cast<std::uint64_t>(),
         py::handle(PyTuple_GET_ITEM(facts.strides.ptr(), axis)).cast<std::uint64_t>() * found.type.item_bytes});
  }
  return found;
}

void* torchs_current_stream(int device) { return os::pointer(helpers().current_stream(device).cast<std::uint64_t>()); }

/// Keeps a registered tensor's memory, and ends its origin's hold with it: a closed region's spans may live on.
struct Registration {
  ~Registration() { origin->hold.reset(); }

  std::shared_ptr<Origin> origin;
  std::shared_ptr<void> keeper;
};

}  // namespace

DescribedMemory memory_of(const py::handle& tensor) {
  if (PyObject_CheckBuffer(tensor.ptr()) != 0) return densely(from_buffer(tensor));
  if (const auto facts = TorchFacts::of(tensor)) return densely(from_torch(tensor, *facts));
  if (py::hasattr(tensor, "__dlpack__")) return densely(from_capsule(helpers().capsule_of(tensor)));
  throw py::type_error(fmt::format("expected a span, a tensor or a buffer of this process, not {}", type_name(tensor)));
}

std::pair<Memory, std::shared_ptr<const Origin>> prepare_to_register(const py::handle& tensor) {
  if (const auto* region = unbox<PyRegion>(tensor)) {
    require_in_place(region->origin.get());
    return {region->region().memory(), region->origin};
  }
  auto [memory, description] = memory_of(tensor);
  const py::object source = helpers().source_of(tensor);
  const auto facts = TorchFacts::of(source);
  if (!facts && description.empty()) return {std::move(memory), nullptr};
  const auto origin = std::make_shared<Origin>(std::move(description));
  if (facts) {
    if (os::pointer(facts->address.cast<std::uint64_t>()) != memory.data) throw_moved();
    origin->hold.emplace(source, *facts);
    memory.keeper = keeper_of(std::make_unique<Registration>(origin, std::move(memory.keeper)));
  }
  return {std::move(memory), origin};
}

void throw_moved() {
  throw py::value_error(
      "the registered tensor now has other memory, as after module.to(), set_() or an assignment to .data; close its "
      "region and register it again");
}

Place place_of(const py::handle& device) {
  const py::tuple parts = helpers().parse_device(device);
  return place_from(parts[0], parts[1]);
}

After after_of(const py::handle& after) {
  if (after.is_none()) return {.current_stream = torchs_current_stream};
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
