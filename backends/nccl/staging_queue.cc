#include "backends/nccl/staging_queue.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include "engine/device/gpu.h"
#include "engine/os/system.h"
#include "engine/wire/data_frames.h"

namespace crossdock::nccl {

class StagingQueue::SideChannel final : public GpuSideChannel {
 public:
  SideChannel(std::shared_ptr<StagingQueue> room, std::uint64_t connection)
      : room_(std::move(room)), lane_(connection) {}

  ~SideChannel() override {
    const std::scoped_lock lock(room_->mutex_);
    room_->incoming_.erase(lane_);
  }

  StagingBuffer take(int device) override {
    const std::scoped_lock lock(room_->mutex_);
    room_->lend_to(device);
    return room_->take(out);
  }

  void send(StagingBuffer buffer, std::uint64_t nbytes) override {
    const std::scoped_lock lock(room_->mutex_);
    room_->require_not_closed();
    room_->outgoing_.push_back({{lane_, nbytes}, std::move(buffer)});
    room_->ring();
  }

  StagingBuffer receive(std::uint64_t nbytes, int device) override {
    const std::scoped_lock lock(room_->mutex_);
    room_->lend_to(device);
    std::deque<Item>& items = room_->incoming_.at(lane_);
    if (items.empty()) return nullptr;
    if (items.front().label.nbytes != nbytes) throw Malformed("a parcel doesn't fit its message");
    StagingBuffer buffer = std::move(items.front().buffer);
    items.pop_front();
    return buffer;
  }

 private:
  std::shared_ptr<StagingQueue> room_;
  std::uint64_t lane_;
};

StagingQueue::StagingQueue() : doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make a doorbell") {}

std::uint64_t StagingQueue::bytes_needed() { return 2 * kMaxSliceBytes * kBuffers; }

void StagingQueue::ring() const { eventfd_write(doorbell_.get(), 1); }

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

std::unique_ptr<GpuSideChannel> StagingQueue::open_side_channel(std::uint64_t connection) {
  const std::scoped_lock lock(mutex_);
  if (!incoming_.try_emplace(connection).second) throw Malformed("two lanes have one name");
  last_used_ = Clock::now();
  return std::make_unique<SideChannel>(shared_from_this(), connection);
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
  const std::scoped_lock lock(mutex_);
  const bool all_home = free_[in].size() == kBuffers && free_[out].size() == kBuffers;
  if (!ready_ || !all_home || last_used_ > instant) return false;
  close({Fault::cancelled, "its communicator was idle, and made way for another"});
  // The connections of both sides wake and end now. Otherwise the next transfer would find them broken, and fail over.
  for (const int socket : sockets_) shutdown(socket, SHUT_RDWR);
  return true;
}

void StagingQueue::stock(int device, std::shared_ptr<void> memory) {
  const std::scoped_lock lock(mutex_);
  require_not_closed();
  device_ = device;
  memory_ = std::move(memory);
  for (std::uint64_t index = 0; index < 2ULL * kBuffers; ++index)
    free_[index % 2].push_back(static_cast<char*>(memory_.get()) + index * kMaxSliceBytes);
}

void StagingQueue::open() {
  const std::scoped_lock lock(mutex_);
  ready_ = true;
}

void StagingQueue::close(const Error& why) {
  const std::scoped_lock lock(mutex_);
  if (!failure_) failure_ = why;
  outgoing_.clear();
  memory_.reset();  // the parcels that are out keep it
  ring();
}

// The communicator is on one GPU. The kernels of others reach its parcels as peers.
void StagingQueue::lend_to(int device) {
  require_not_closed();
  if (device < 0 || device == device_ || std::ranges::count(other_devices_, device) > 0) return;
  gpu().allow_access(device, {os::address_of(memory_.get()), bytes_needed(), device_});
  other_devices_.push_back(device);
}

GpuSideChannel::StagingBuffer StagingQueue::take(Way way) {
  if (free_[way].empty()) return nullptr;
  char* bytes = free_[way].back();
  free_[way].pop_back();
  return {bytes, [room = shared_from_this(), memory = memory_, way](char* dropped) {
            const std::scoped_lock lock(room->mutex_);
            room->free_[way].push_back(dropped);
            room->last_used_ = Clock::now();
            if (way == in && room->freed_++ == 0) room->ring();
          }};
}

GpuSideChannel::StagingBuffer StagingQueue::reserve() {
  const std::scoped_lock lock(mutex_);
  require_not_closed();
  GpuSideChannel::StagingBuffer buffer = take(in);
  if (!buffer) throw Malformed("it sends more parcels than there is room for");
  return buffer;
}

void StagingQueue::deliver(Item item) {
  const std::scoped_lock lock(mutex_);
  if (const auto connection = incoming_.find(item.label.connection); connection != incoming_.end())
    connection->second.push_back(std::move(item));
}

std::vector<StagingQueue::Item> StagingQueue::take_outgoing(std::size_t most) {
  const std::scoped_lock lock(mutex_);
  std::vector<Item> items;
  for (; items.size() < most && !outgoing_.empty(); outgoing_.pop_front())
    items.push_back(std::move(outgoing_.front()));
  return items;
}

std::uint32_t StagingQueue::take_freed() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(freed_, 0);
}

}  // namespace crossdock::nccl
