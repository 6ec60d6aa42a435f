#include "engine/ep/torch_allocator.h"

#include <map>
#include <mutex>

#include "engine/device/gpu.h"

namespace crossdock::ep {
namespace {

thread_local void* next_segment = nullptr;

}  // namespace

void* idle_stream(int device) {
  static auto* const streams = new std::map<int, std::shared_ptr<void>>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<void>& stream = (*streams)[device];
  if (!stream) stream = gpu().make_stream(device);
  return stream.get();
}

void set_next_segment(void* address) { next_segment = address; }

void* crossdock_allocate_segment(std::size_t /*size*/, int /*device*/, void* /*stream*/) { return next_segment; }

void crossdock_free_segment(void* /*address*/, std::size_t /*size*/, int /*device*/, void* /*stream*/) {}

}  // namespace crossdock::ep
