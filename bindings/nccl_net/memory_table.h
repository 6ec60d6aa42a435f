#pragma once

// The host memory that all connections share: NCCL's buffers, and the plugin's own staging buffers.

#include <map>
#include <mutex>
#include <utility>

#include "crossdock/endpoint.h"

namespace crossdock::nccl_net {

struct HostBuffer {
  char* data;
  Region region;
};

/// Thread-safe.
class MemoryTable {
 public:
  explicit MemoryTable(Endpoint& endpoint) : endpoint_(endpoint) {}

  /// NCCL registers one buffer with every point-to-point connection. They all get one region, so that a NIC pins the
  /// buffer once.
  HostBuffer add(char* data, std::size_t nbytes);
  /// Undoes one `add`. The last closes the region, since NCCL then frees the memory.
  void remove(const HostBuffer& buffer);

  /// Returns a buffer of at least that size. There are never more than NCCL has had receives under way at once.
  HostBuffer take_staging(std::size_t nbytes);
  /// No transfer may use the buffer any more.
  void give_back_staging(HostBuffer buffer);

 private:
  struct Shared {
    Region region;
    std::size_t users = 0;
  };

  Endpoint& endpoint_;
  std::mutex mutex_;
  std::map<std::pair<char*, std::size_t>, Shared> registered_;
  std::multimap<std::size_t, HostBuffer> idle_staging_;  ///< By size.
};

}  // namespace crossdock::nccl_net
