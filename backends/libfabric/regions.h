#pragma once

// Registered memory on a NIC whose keys each work on one endpoint, or take offsets for addresses.
//
// The engine wants one key for all connections, with virtual addresses. So it gets a random handle. The first time that
// a peer uses a handle on a connection, the peer asks for a key, and this side binds the memory to that connection's
// endpoint. A key thus dies with its connection, and no later endpoint at the same address accepts it.

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "backends/libfabric/provider.h"

namespace crossdock::libfabric {

/// A connection, as the regions that it has bound see it.
class RegionUser {
 public:
  /// Closes the connection's key for the handle, if it has one.
  virtual void unbind(MemoryKey handle) = 0;

 protected:
  ~RegionUser() = default;
};

/// Thread-safe. It calls no user under its lock.
class RegionTable : public std::enable_shared_from_this<RegionTable> {
 public:
  /// The result's remote key is the handle. Destroying the result unbinds the memory from all users.
  std::unique_ptr<MemoryRegion> add(const MemoryRequest& request, std::unique_ptr<Registration> pinned);
  /// Returns nothing if there is no such handle. Otherwise the user will be asked to unbind it.
  std::optional<MemoryRequest> use(MemoryKey handle, std::weak_ptr<RegionUser> user);

 private:
  class Listed;
  struct Entry {
    MemoryRequest memory;
    std::vector<std::weak_ptr<RegionUser>> users;
  };

  void remove(MemoryKey handle);

  std::mutex mutex_;
  std::unordered_map<MemoryKey, Entry> entries_;
};

}  // namespace crossdock::libfabric
