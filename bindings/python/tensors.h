#pragma once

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

/// The bytes of a torch tensor, a buffer or a DLPack object, in storage order. Throws if it has gaps. Its owner can't
/// free or move them while their keeper lives.
DescribedMemory memory_of(const py::handle& tensor);

/// What a region and its spans know of the tensor that was registered.
struct Origin {
  std::string description;
  std::optional<TorchHold> hold;  ///< For a torch tensor, until the engine lets go of the memory.
};

/// The origin is null for plain bytes.
std::pair<Memory, std::shared_ptr<const Origin>> prepare_to_register(const py::handle& tensor);

[[noreturn]] void throw_moved();

inline void require_in_place(const Origin* origin) {
  if (origin && origin->hold && origin->hold->moved()) throw_moved();
}

/// "cpu", "pinned", "cuda", "cuda:N" or a torch.device.
Place place_of(const py::handle& device);

/// None, False, an event or a stream.
After after_of(const py::handle& after);

}  // namespace crossdock::python
