#include "bindings/nccl_net/memory_table.h"

#include <bit>

namespace crossdock::nccl_net {

// NCCL's buffers are pinned, but the engine is told that they are ordinary memory. It then never calls CUDA for them,
// which could wait for the kernel of NCCL's that is waiting for the plugin.
HostBuffer MemoryTable::add(char* data, std::size_t nbytes) {
  const std::scoped_lock lock(mutex_);
  auto found = registered_.find({data, nbytes});
  if (found == registered_.end()) {
    const Region region = endpoint_.register_memory({.data = data, .nbytes = nbytes});
    found = registered_.emplace(std::pair(data, nbytes), Shared{region}).first;
  }
  ++found->second.users;
  return {data, found->second.region};
}

void MemoryTable::remove(const HostBuffer& buffer) {
  std::unique_lock lock(mutex_);
  const std::pair<char*, std::size_t> key(buffer.data, buffer.region.nbytes());
  if (--registered_.at(key).users > 0) return;
  registered_.erase(key);
  lock.unlock();
  buffer.region.close();
}

HostBuffer MemoryTable::take_staging(std::size_t nbytes) {
  const std::size_t size = std::bit_ceil(nbytes);
  if (const std::scoped_lock lock(mutex_); auto idle = idle_staging_.extract(size)) return std::move(idle.mapped());
  const std::shared_ptr<char[]> bytes(new char[size]);
  return {bytes.get(), endpoint_.register_memory({.data = bytes.get(), .nbytes = size, .keeper = bytes})};
}

void MemoryTable::give_back_staging(HostBuffer buffer) {
  const std::scoped_lock lock(mutex_);
  const std::size_t size = buffer.region.nbytes();
  idle_staging_.emplace(size, std::move(buffer));
}

}  // namespace crossdock::nccl_net
