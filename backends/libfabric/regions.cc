#include "backends/libfabric/regions.h"

#include "engine/os/system.h"

namespace crossdock::libfabric {

class RegionTable::Listed final : public MemoryRegion {
 public:
  Listed(std::shared_ptr<RegionTable> table, std::unique_ptr<Registration> pinned)
      : table_(std::move(table)), pinned_(std::move(pinned)) {}
  ~Listed() override { table_->remove(remote_key); }

 private:
  std::shared_ptr<RegionTable> table_;
  std::unique_ptr<Registration> pinned_;
};

std::unique_ptr<MemoryRegion> RegionTable::add(const MemoryRequest& request, std::unique_ptr<Registration> pinned) {
  auto region = std::make_unique<Listed>(shared_from_this(), std::move(pinned));
  if (!request.for_peers) return region;
  // `cxi` maps memory by its address even when it is given a dma-buf, so no descriptor need be kept.
  MemoryRequest memory = request;
  memory.dma_buf = -1;
  memory.dma_buf_offset = 0;
  const std::scoped_lock lock(mutex_);
  MemoryKey handle = 0;  // A region that isn't listed has this key.
  while (handle == 0 || entries_.contains(handle)) handle = os::random<MemoryKey>();
  entries_[handle].memory = memory;
  region->remote_key = handle;
  return region;
}

std::optional<MemoryRequest> RegionTable::use(MemoryKey handle, std::weak_ptr<RegionUser> user) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(handle);
  if (found == entries_.end()) return {};
  std::erase_if(found->second.users, [](const auto& other) { return other.expired(); });
  found->second.users.push_back(std::move(user));
  return found->second.memory;
}

void RegionTable::remove(MemoryKey handle) {
  std::unique_lock lock(mutex_);
  const auto removed = entries_.extract(handle);
  lock.unlock();
  if (!removed) return;
  for (const auto& weak : removed.mapped().users) {
    if (const std::shared_ptr<RegionUser> user = weak.lock()) user->unbind(handle);
  }
}

}  // namespace crossdock::libfabric
