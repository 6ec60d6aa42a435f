#include "engine/device/staging.h"

#include "engine/device/gpu.h"

namespace crossdock {

void Staging::Return::operator()(char* chunk) const {
  const std::scoped_lock lock(staging->mutex_);
  staging->free_[static_cast<std::size_t>(direction)].push_back(chunk);
}

void Staging::prepare(int device) {
  prepared_.run([&] {
    auto pool = std::make_unique<Pool>(bytes_);
    pool->memory.exclude_from_fork();
    pool->pin = gpu().pin(device, pool->memory.data(), bytes_);
    const std::scoped_lock lock(mutex_);
    pool_ = std::move(pool);
    for (std::uint64_t index = 0; index < bytes_ / kChunkBytes; ++index) {
      free_[index % 2].push_back(pool_->memory.data() + index * kChunkBytes);
    }
  });
}

Staging::Chunk Staging::take(Direction direction) {
  const std::scoped_lock lock(mutex_);
  std::vector<char*>& free = free_[static_cast<std::size_t>(direction)];
  if (free.empty()) return {};
  Chunk chunk(free.back(), {this, direction});
  free.pop_back();
  return chunk;
}

void Staging::clear() {
  // The pool outlives the lock, because unpinning may wait for the device.
  std::unique_ptr<Pool> pool;
  const std::scoped_lock lock(mutex_);
  free_ = {};
  pool = std::move(pool_);
}

}  // namespace crossdock
