#pragma once

#include <cstddef>
#include <mutex>
#include <optional>

#include "crossdock/device_channel.h"
#include "engine/device/waiting_kernels.h"

namespace crossdock::device_api {

namespace protocol = device::protocol;
using device::u64;

/// All the memory of this process that kernels reach through a handle. It stays valid for as long as this object lives,
/// even if the endpoint closes. Thread-safe.
class KernelMemory {
 public:
  KernelMemory(Endpoint& endpoint, const Region& buffer, const DeviceChannelOptions& options);

  /// Where the kernels run.
  Place place() const { return place_; }
  u64 source_bytes() const { return source_.nbytes; }
  const Region& state() const { return state_.region; }
  const Region& mapped_signals() const { return mapped_signals_.region; }
  const Region& counted_signals() const { return counted_signals_.region; }
  device::Handle handle() const { return {state_.memory.data}; }
  protocol::HostWords& host_words() const { return *static_cast<protocol::HostWords*>(host_.memory.data); }
  device::CommandQueue queue() const;

  /// These wait for the driver's copies, which need no SM. So they work while kernels run.
  void write_peer(std::uint32_t index, const protocol::PeerEntry& entry);
  void set_peer_count(std::uint32_t count);
  void mark_failed();
  void close_peer(std::uint32_t index);
  bool has_puts_inside(std::uint32_t index);
  /// Lets go of the user's buffer, once no put can read it any more.
  void release_source() { source_.keeper.reset(); }

 private:
  struct Allocation {
    Allocation(Endpoint& endpoint, u64 nbytes, Place place)
        : region(endpoint.allocate(nbytes, place)), memory(region.memory()) {}

    Region region;
    Memory memory;
  };

  u64* word_at(std::size_t offset) const;
  /// Stores the first `nbytes` of the value at an offset in the state.
  void write(std::size_t offset, const void* value, std::size_t nbytes);
  void write_word(std::size_t offset, u64 value) { write(offset, &value, sizeof value); }
  u64 read_word(std::size_t offset);
  void copy_on_gpu(const void* from, const void* to, std::size_t nbytes) const;

  std::optional<WaitingKernels> waiting_kernels_;
  Memory source_;
  const Place place_;
  const u64 capacity_;
  const Allocation state_;
  const Allocation mapped_signals_;
  const Allocation counted_signals_;
  const Allocation host_;
  std::mutex scratch_mutex_;
  const Allocation scratch_;  ///< Copies to and from a GPU's state go through this.
};

}  // namespace crossdock::device_api
