#pragma once

// Keeps a forked child from holding its parent's RDMA resources.
//
// The kernel destroys a process's queue pairs and registrations only when the last reference to its open device goes.
// A child inherits such references, both as descriptors and as mappings of the device. If the parent then died, its
// memory would stay pinned, and its queue pairs would go on accepting writes.

#include <string_view>

namespace crossdock::verbs {

/// While this object lives, a forked child closes its copy of a descriptor that libibverbs owns. The object must be
/// destroyed before libibverbs closes the descriptor.
class ClosedInChild {
 public:
  /// If the descriptor is an open device, `device_file` is its name in /dev/infiniband. The child then drops its
  /// mappings of that device too.
  explicit ClosedInChild(int descriptor, std::string_view device_file = {});
  ~ClosedInChild();
  ClosedInChild(const ClosedInChild&) = delete;
  ClosedInChild& operator=(const ClosedInChild&) = delete;

 private:
  int descriptor_;
};

}  // namespace crossdock::verbs
