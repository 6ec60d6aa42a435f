#include "engine/device/staging.h"

#include "engine/device/gpu.h"

namespace crossdock {

void Staging::Return::operator()(char* chunk) const {
  const std::scoped_lock lock(staging->mutex_);
  staging->free_[static_cast<std::size_t>(way)].push_back(chunk);
}

void Staging::prepare(int device) {
  const std::scoped_lock lock(mutex_);
  if (memory_) return;
  auto memory = std::make_unique<os::Mapping>(bytes_);
  memory->hide_from_children();
  pin_ = gpu().pin(device, memory->data(), bytes_);
  memory_ = std::move(memory);
  for (std::uint64_t index = 0; index < bytes_ / kChunkBytes; ++index) {
    free_[index % 2].push_back(memory_->data() + index * kChunkBytes);
  }
}

Staging::Chunk Staging::take(Way way) {
  const std::scoped_lock lock(mutex_);
  std::vector<char*>& free = free_[static_cast<std::size_t>(way)];
  if (free.empty()) return {};
  Chunk chunk(free.back(), {this, way});
  free.pop_back();
  return chunk;
}

void Staging::clear() {
  const std::scoped_lock lock(mutex_);
  free_ = {};
  pin_.reset();
  memory_.reset();
}

}  // namespace crossdock
