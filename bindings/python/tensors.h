#pragma once

// Finds the memory of tensors and buffers, and converts the arguments that name a device or GPU work.

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <string>

#include "bindings/python/holds.h"
#include "crossdock/endpoint.h"

namespace crossdock::python {

namespace py = pybind11;

struct DescribedMemory {
  Memory memory;
  std::string description;
};

/// Returns the bytes of a torch tensor, a buffer or a DLPack object, in storage order. Throws if the tensor has gaps.
/// The bytes can't be freed or moved while a copy of the result lives.
DescribedMemory memory_of(const py::handle& tensor);

/// What a region and its spans remember about the tensor that was registered.
struct RegisteredTensor {
  std::string description;
  std::optional<TorchHold> hold;  ///< Set for a torch tensor, until the engine releases the memory.
};

/// The second result is null for plain bytes, which have no dtype and can't move.
std::pair<Memory, std::shared_ptr<const RegisteredTensor>> prepare_to_register(const py::handle& tensor);

[[noreturn]] void throw_moved();

/// Throws if the tensor now points to other memory than it did when it was registered.
inline void require_in_place(const RegisteredTensor* registered) {
  if (registered && registered->hold && registered->hold->moved()) throw_moved();
}

/// Converts "cpu", "pinned", "cuda", "cuda:N" or a torch.device.
Place place_of(const py::handle& device);

/// Returns torch's current stream on the device, for which a transfer waits by default.
void* torch_current_stream(int device);

/// Converts None, False, a GpuMark, or a CUDA event or stream of torch's.
After after_of(const py::handle& after);

}  // namespace crossdock::python
