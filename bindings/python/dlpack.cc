#include "bindings/python/dlpack.h"

#include <dlpack/dlpack.h>

#include <array>

#include "bindings/python/interpreter.h"
#include "engine/os/text.h"

namespace crossdock::python {
namespace {

/// The names that a capsule has before and after a consumer takes its tensor.
template <class Managed>
struct CapsuleNames {
  static constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* kUnused = kVersioned ? "dltensor_versioned" : "dltensor";
  static constexpr const char* kUsed = kVersioned ? "used_dltensor_versioned" : "used_dltensor";
};

Place place_of_device(DLDevice device) {
  if (device.device_type == kDLCPU) return {};
  if (device.device_type == kDLCUDAHost) return {MemoryKind::pinned};
  if (device.device_type == kDLCUDA || device.device_type == kDLCUDAManaged)
    return {MemoryKind::cuda, device.device_id};
  throw py::value_error(fmt::format("the tensor is on neither the CPU nor a CUDA device (DLPack type {})",
                                    static_cast<int>(device.device_type)));
}

// Pinned memory is exported as plain CPU memory, because torch refuses kDLCUDAHost.
DLDevice device_of(Place place) { return {place.on_gpu() ? kDLCUDA : kDLCPU, place.device}; }

// Returns the name that torch and numpy give the type.
std::string dtype_of(DLDataType type) {
  // The index is the DLDataTypeCode. Each type from kDLBool on has only one size, so its name needs none added.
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
  std::string name = type.code < kNames.size() ? kNames[type.code] : fmt::format("dlpack_{}", unsigned{type.code});
  if (type.code < kDLBool) name += std::to_string(type.bits);
  if (type.lanes > 1) name += fmt::format("_x{}", type.lanes);
  return name;
}

template <class Managed>
StridedMemory consume(const py::handle& capsule) {
  using Names = CapsuleNames<Managed>;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Names::kUnused));
  if (!managed) throw py::error_already_set();
  StridedMemory found;
  if constexpr (Names::kVersioned) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      throw py::value_error(fmt::format("DLPack version {} is not supported", managed->version.major));
    }
    found.memory.read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  }
  PyCapsule_SetName(capsule.ptr(), Names::kUsed);
  found.memory.keeper = released_with_gil(managed, [](void* pointer) {
    auto* finished = static_cast<Managed*>(pointer);
    if (finished->deleter) finished->deleter(finished);
  });

  const DLTensor& tensor = managed->dl_tensor;
  const unsigned item_bits = unsigned{tensor.dtype.bits} * tensor.dtype.lanes;
  if (item_bits == 0 || item_bits % 8 != 0) {
    throw py::value_error("the tensor's items are not whole bytes; view it as uint8");
  }
  found.memory.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  found.memory.place = place_of_device(tensor.device);
  found.type = {dtype_of(tensor.dtype), item_bits / 8};
  for (std::int32_t axis = 0; axis < tensor.ndim; ++axis) {
    found.type.axes.push_back({static_cast<std::uint64_t>(tensor.shape[axis]),
                               tensor.strides ? static_cast<std::uint64_t>(tensor.strides[axis] * item_bits / 8) : 0});
  }
  if (!tensor.strides) found.type.make_row_major();
  return found;
}

template <class Managed>
py::object produce(const Memory& memory) {
  using Names = CapsuleNames<Managed>;
  struct Exported {
    Managed managed{};
    std::shared_ptr<void> keep_alive;
    std::int64_t length = 0;
    std::int64_t stride = 1;
  };
  auto exported = std::make_unique<Exported>();
  exported->keep_alive = memory.keeper;
  exported->length = static_cast<std::int64_t>(memory.nbytes);
  Managed& managed = exported->managed;
  managed.dl_tensor = {.data = memory.data,
                       .device = device_of(memory.place),
                       .ndim = 1,
                       .dtype = {kDLUInt, 8, 1},
                       .shape = &exported->length,
                       .strides = &exported->stride};
  managed.manager_ctx = exported.get();
  managed.deleter = [](Managed* finished) { delete static_cast<Exported*>(finished->manager_ctx); };
  if constexpr (Names::kVersioned) {
    managed.version = {DLPACK_MAJOR_VERSION, 0};  // The tensor uses nothing that a later minor version added.
    managed.flags = memory.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0;
  } else if (memory.read_only) {
    throw py::buffer_error("read-only memory needs a consumer of DLPack 1.0 or later");
  }

  PyObject* capsule = PyCapsule_New(&managed, Names::kUnused, [](PyObject* dropped) {
    if (PyCapsule_IsValid(dropped, Names::kUnused) == 0) return;  // A consumer owns the tensor.
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(dropped, Names::kUnused));
    unused->deleter(unused);
  });
  if (!capsule) throw py::error_already_set();
  std::ignore = exported.release();
  return py::reinterpret_steal<py::object>(capsule);
}

}  // namespace

StridedMemory from_capsule(const py::handle& capsule) {
  const bool versioned = PyCapsule_IsValid(capsule.ptr(), CapsuleNames<DLManagedTensorVersioned>::kUnused) != 0;
  return versioned ? consume<DLManagedTensorVersioned>(capsule) : consume<DLManagedTensor>(capsule);
}

py::object to_capsule(const Memory& memory, bool versioned) {
  return versioned ? produce<DLManagedTensorVersioned>(memory) : produce<DLManagedTensor>(memory);
}

py::tuple dlpack_device(Place place) {
  const DLDevice device = device_of(place);
  return py::make_tuple(static_cast<int>(device.device_type), device.device_id);
}

}  // namespace crossdock::python
