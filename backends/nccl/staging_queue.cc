#include "backends/nccl/staging_queue.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include "engine/device/gpu.h"
#include "engine/os/mutex.h"
#include "engine/os/system.h"
#include "engine/wire/data_frames.h"

namespace crossdock::nccl {

/// One connection's view of the queue.
class StagingQueue::SideChannel final : public GpuSideChannel {
 public:
  SideChannel(std::shared_ptr<StagingQueue> queue, std::uint64_t connection_id)
      : queue_(std::move(queue)), connection_id_(connection_id) {}

  ~SideChannel() override {
    // The unread buffers may be the last to hold the GPU memory, so they are dropped after the unlock.
    decltype(incoming_)::node_type unread;
    const std::scoped_lock lock(queue_->mutex_);
    unread = queue_->incoming_.extract(connection_id_);
  }

  StagingBuffer take(int device) override {
    allow_access(device);
    const std::scoped_lock lock(queue_->mutex_);
    queue_->require_not_closed();
    return queue_->take(out);
  }

  void send(StagingBuffer buffer, std::uint64_t nbytes) override {
    const std::scoped_lock lock(queue_->mutex_);
    queue_->require_not_closed();
    queue_->outgoing_.push_back({{connection_id_, nbytes}, std::move(buffer)});
    queue_->wake_thread();
  }

  StagingBuffer receive(std::uint64_t nbytes, int device) override {
    allow_access(device);
    const std::scoped_lock lock(queue_->mutex_);
    queue_->require_not_closed();
    std::deque<Item>& items = queue_->incoming_.at(connection_id_);
    if (items.empty()) return nullptr;
    if (items.front().info.nbytes != nbytes) throw Malformed("a staging buffer doesn't fit its message");
    StagingBuffer buffer = std::move(items.front().buffer);
    items.pop_front();
    return buffer;
  }

 private:
  void allow_access(int device) {
    if (device < 0 || device == last_device_) return;
    queue_->allow_access(device);
    last_device_ = device;
  }

  std::shared_ptr<StagingQueue> queue_;
  std::uint64_t connection_id_;
  int last_device_ = -1;  ///< A device that is known to have access.
};

StagingQueue::StagingQueue() : wake_fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an eventfd") {}

std::uint64_t StagingQueue::bytes_needed() { return 2 * kMaxSliceBytes * kBuffers; }

void StagingQueue::wake_thread() const { eventfd_write(wake_fd_.get(), 1); }

bool StagingQueue::ready() {
  const std::scoped_lock lock(mutex_);
  require_not_closed();
  return ready_;
}

bool StagingQueue::closed() {
  const std::scoped_lock lock(mutex_);
  return failure_.has_value();
}

void StagingQueue::require_not_closed() {
  const std::scoped_lock lock(mutex_);
  if (failure_) throw Error(*failure_);
}

std::unique_ptr<GpuSideChannel> StagingQueue::open_side_channel(std::uint64_t connection_id) {
  const std::scoped_lock lock(mutex_);
  if (!incoming_.try_emplace(connection_id).second) throw Malformed("two connections have the same id");
  last_used_ = Clock::now();
  return std::make_unique<SideChannel>(shared_from_this(), connection_id);
}

void StagingQueue::watch_socket(const os::Fd& socket) {
  const std::scoped_lock lock(mutex_);
  sockets_.insert(socket.get());
}

void StagingQueue::forget_socket(const os::Fd& socket) {
  const std::scoped_lock lock(mutex_);
  sockets_.erase(socket.get());
}

Instant StagingQueue::last_used() {
  const std::scoped_lock lock(mutex_);
  return last_used_;
}

bool StagingQueue::close_if_idle_since(Instant instant) {
  std::shared_ptr<void> memory;  // Dropped after the unlock.
  const std::scoped_lock lock(mutex_);
  const bool all_free = free_[in].size() == kBuffers && free_[out].size() == kBuffers;
  if (!ready_ || !all_free || last_used_ > instant) return false;
  memory = memory_;
  close({Fault::cancelled, "its communicator was idle, and made room for another"});
  // Wake the connections on both sides, so that they end now. Otherwise the next transfer would find them broken, and
  // fail over.
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  return true;
}

void StagingQueue::set_memory(int device, std::shared_ptr<void> memory) {
  const std::scoped_lock lock(mutex_);
  require_not_closed();
  device_ = device;
  memory_ = std::move(memory);
  for (std::uint64_t index = 0; index < 2ULL * kBuffers; ++index)
    free_[index % 2].push_back(static_cast<char*>(memory_.get()) + index * kMaxSliceBytes);
}

void StagingQueue::mark_ready() {
  const std::scoped_lock lock(mutex_);
  ready_ = true;
}

void StagingQueue::close(const Error& why) {
  std::shared_ptr<void> memory;  // Dropped after the unlock. Each buffer that is still in use keeps the memory too.
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = why;
  outgoing_.clear();
  memory.swap(memory_);
  wake_thread();
}

// The buffers are all on the communicator's GPU, so kernels on other GPUs need peer access. Two threads may allow the
// same device at once, which does no harm.
void StagingQueue::allow_access(int device) {
  std::shared_ptr<void> memory;
  int owner = -1;
  {
    const std::scoped_lock lock(mutex_);
    require_not_closed();
    if (device == device_ || allowed_devices_.contains(device)) return;
    if (!memory_) throw Error(Fault::failed, "its communicator has not started");
    memory = memory_;
    owner = device_;
  }
  os::assert_no_lock_held();
  gpu().allow_access(device, {os::address_of(memory.get()), bytes_needed(), owner});
  const std::scoped_lock lock(mutex_);
  allowed_devices_.insert(device);
}

GpuSideChannel::StagingBuffer StagingQueue::take(Direction direction) {
  if (free_[direction].empty()) return nullptr;
  char* bytes = free_[direction].back();
  free_[direction].pop_back();
  return {bytes, [queue = shared_from_this(), memory = memory_, direction](char* dropped) {
            const std::scoped_lock lock(queue->mutex_);
            queue->free_[direction].push_back(dropped);
            queue->last_used_ = Clock::now();
            if (direction == in && queue->freed_++ == 0) queue->wake_thread();
          }};
}

GpuSideChannel::StagingBuffer StagingQueue::reserve() {
  const std::scoped_lock lock(mutex_);
  require_not_closed();
  GpuSideChannel::StagingBuffer buffer = take(in);
  if (!buffer) throw Malformed("it sends more buffers than it has credits for");
  return buffer;
}

void StagingQueue::deliver(Item item) {
  const std::scoped_lock lock(mutex_);
  if (const auto connection = incoming_.find(item.info.connection_id); connection != incoming_.end())
    connection->second.push_back(std::move(item));
}

std::vector<StagingQueue::Item> StagingQueue::take_outgoing(std::size_t max_items) {
  const std::scoped_lock lock(mutex_);
  std::vector<Item> items;
  for (; items.size() < max_items && !outgoing_.empty(); outgoing_.pop_front())
    items.push_back(std::move(outgoing_.front()));
  return items;
}

std::uint32_t StagingQueue::take_freed() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(freed_, 0);
}

}  // namespace crossdock::nccl
