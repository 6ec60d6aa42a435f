#include "engine/memory/buffer.h"

#include "engine/os/mapping.h"
#include "engine/os/system.h"

namespace crossdock {
namespace {

struct SharedMemory {
  explicit SharedMemory(std::uint64_t size)
      : file(os::make_shared_file("crossdock-region", size)), mapping(file, size, true) {
    mapping.commit(file);
  }

  os::Fd file;
  os::Mapping mapping;
  std::shared_ptr<void> page_lock;
};

}  // namespace

Buffer allocate_buffer(std::uint64_t nbytes, Place place) {
  Buffer buffer{.size = std::max<std::uint64_t>(nbytes, 1), .place = place};
  if (place.on_gpu()) {
    buffer.storage = gpu().allocate(place.device, buffer.size);
    buffer.base = os::address_of(buffer.storage.get());
    return buffer;
  }
  const auto shared = std::make_shared<SharedMemory>(buffer.size);
  if (place.kind == MemoryKind::pinned) {
    shared->page_lock = gpu().pin(std::max(gpu().prepared_device(), 0), shared->mapping.data(), buffer.size);
  }
  buffer.base = os::address_of(shared->mapping.data());
  buffer.file = &shared->file;
  buffer.storage = shared;
  return buffer;
}

}  // namespace crossdock
