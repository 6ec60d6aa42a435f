#pragma once

// Owns libfabric's objects, and turns its error codes into exceptions.

#include <rdma/fabric.h>
#include <rdma/fi_errno.h>

#include <memory>
#include <string_view>

#include "crossdock/error.h"
#include "engine/os/text.h"

namespace crossdock::libfabric {

struct CloseFid {
  void operator()(auto* object) const { fi_close(&object->fid); }
};

template <class Object>
using Owned = std::unique_ptr<Object, CloseFid>;

inline void check(long status, std::string_view doing) {
  if (status >= 0) return;
  throw Error(Fault::failed, fmt::format("libfabric cannot {}: {}", doing, fi_strerror(static_cast<int>(-status))));
}

/// Calls `function` with the place for a new object, and returns that object.
template <class Object>
Owned<Object> opened(std::string_view doing, const auto& function) {
  Object* object = nullptr;
  check(function(&object), doing);
  return Owned<Object>(object);
}

}  // namespace crossdock::libfabric
