#include "bindings/python/dlpack.h"

#include <array>

#include "bindings/python/interpreter.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

constexpr std::int32_t kCpu = 1;
constexpr std::int32_t kCuda = 2;
constexpr std::int32_t kCudaHost = 3;
constexpr std::int32_t kCudaManaged = 13;
constexpr std::uint8_t kUnsigned = 1;
constexpr std::uint8_t kBool = 6;
constexpr std::uint64_t kReadOnly = 1;

// The binary layouts that the standard fixes.
struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_id;
  std::int32_t ndim;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  static constexpr const char* kUsedName = "used_dltensor";

  Tensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  static constexpr const char* kUsedName = "used_dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 0;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

Place place_of_tensor(const Tensor& tensor) {
  if (tensor.device_type == kCpu) return {};
  if (tensor.device_type == kCudaHost) return {MemoryKind::pinned};
  if (tensor.device_type == kCuda || tensor.device_type == kCudaManaged) return {MemoryKind::cuda, tensor.device_id};
  throw py::value_error(
      fmt::format("the tensor is on neither the CPU nor a CUDA device (DLPack type {})", tensor.device_type));
}

// As torch and numpy name it.
std::string dtype_of(const Tensor& tensor) {
  // By the standard's codes. Those from kBool on have one size.
  static constexpr std::array kNames{"int",
                                     "uint",
                                     "float",
                                     "handle",
                                     "bfloat",
                                     "complex",
                                     "bool",
                                     "float8_e3m4",
                                     "float8_e4m3",
                                     "float8_e4m3b11fnuz",
                                     "float8_e4m3fn",
                                     "float8_e4m3fnuz",
                                     "float8_e5m2",
                                     "float8_e5m2fnuz",
                                     "float8_e8m0fnu",
                                     "float6_e2m3fn",
                                     "float6_e3m2fn",
                                     "float4_e2m1fn"};
  std::string name =
      tensor.code < kNames.size() ? kNames[tensor.code] : fmt::format("dlpack_{}", unsigned{tensor.code});
  if (tensor.code < kBool) name += std::to_string(tensor.bits);
  if (tensor.lanes > 1) name += fmt::format("_x{}", tensor.lanes);
  return name;
}

template <class Managed>
Strided consume(const py::handle& capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  if (!managed) throw py::error_already_set();
  Strided found;
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1) throw py::value_error(fmt::format("DLPack version {} is not supported", managed->major));
    found.memory.read_only = (managed->flags & kReadOnly) != 0;
  }
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  found.memory.keeper = released_with_gil(managed, [](void* pointer) {
    auto* finished = static_cast<Managed*>(pointer);
    if (finished->deleter) finished->deleter(finished);
  });

  const Tensor& tensor = managed->tensor;
  const unsigned item_bits = unsigned{tensor.bits} * tensor.lanes;
  if (item_bits == 0 || item_bits % 8 != 0)
    throw py::value_error("the tensor's items are not whole bytes; view it as uint8");
  found.memory.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  found.memory.place = place_of_tensor(tensor);
  found.type = {dtype_of(tensor), item_bits / 8};
  for (std::int32_t axis = 0; axis < tensor.ndim; ++axis) {
    found.type.axes.push_back({static_cast<std::uint64_t>(tensor.shape[axis]),
                               tensor.strides ? static_cast<std::uint64_t>(tensor.strides[axis] * item_bits / 8) : 0});
  }
  if (!tensor.strides) found.type.make_row_major();
  return found;
}

template <class Managed>
py::object produce(const Memory& memory) {
  struct Lent {
    Managed managed{};
    std::shared_ptr<void> keeper;
    std::int64_t length = 0;
    std::int64_t stride = 1;
  };
  auto lent = std::make_unique<Lent>();
  lent->keeper = memory.keeper;
  lent->length = static_cast<std::int64_t>(memory.nbytes);
  Managed& managed = lent->managed;
  managed.tensor = {memory.data,
                    memory.place.on_gpu() ? kCuda : kCpu,
                    memory.place.device,
                    1,
                    kUnsigned,
                    8,
                    1,
                    &lent->length,
                    &lent->stride,
                    0};
  managed.context = lent.get();
  managed.deleter = [](Managed* finished) { delete static_cast<Lent*>(finished->context); };
  if constexpr (std::is_same_v<Managed, Versioned>) {
    managed.flags = memory.read_only ? kReadOnly : 0;
  } else if (memory.read_only) {
    throw py::buffer_error("read-only memory needs a consumer of DLPack 1.0 or later");
  }

  PyObject* capsule = PyCapsule_New(&managed, Managed::kName, [](PyObject* dropped) {
    if (PyCapsule_IsValid(dropped, Managed::kName) == 0) return;  // a consumer owns it
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(dropped, Managed::kName));
    unused->deleter(unused);
  });
  if (!capsule) throw py::error_already_set();
  std::ignore = lent.release();
  return py::reinterpret_steal<py::object>(capsule);
}

}  // namespace

Strided from_capsule(const py::handle& capsule) {
  return PyCapsule_IsValid(capsule.ptr(), Versioned::kName) != 0 ? consume<Versioned>(capsule)
                                                                 : consume<Unversioned>(capsule);
}

py::object to_capsule(const Memory& memory, bool versioned) {
  return versioned ? produce<Versioned>(memory) : produce<Unversioned>(memory);
}

// Pinned memory is given as plain CPU memory, which is all that torch takes.
py::tuple dlpack_device(Place place) { return py::make_tuple(place.on_gpu() ? kCuda : kCpu, place.device); }

}  // namespace crossdock::python
