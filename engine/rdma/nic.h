#pragma once

// The interface of a NIC that reads and writes one-sidedly. A backend supplies registration and reliable queue pairs,
// and this folder does the rest: exchanging keys, striping over NICs, pacing, failover, and packing tiny blocks.
//
// To turn a Nic into a backend:
//
//   1. Implement the three classes below: Nic, QueuePairs and MemoryRegion.
//   2. Write a function that opens a Port (engine/rdma/port_table.h) for each usable NIC, and returns
//      `make_nic_backend(name, context, ports, distances_to)` (engine/rdma/nic_backend.h).
//   3. Add a row with that function to the table in backends/backends.cc.
//
// benchmarks/instant_nic.h has the smallest example, and backends/rdma/ is the real one. An endpoint may use several
// NIC backends at once.
//
// A method that fails throws Error, and its message gives the remedy if there is one. `post`, `poll` and `arm` run on
// threads that move data, so they must never block. Registering memory, making or connecting queue pairs, and
// destroying either may block, because the engine does those on threads that are meant for it.

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "engine/os/clock.h"

namespace crossdock {

/// Names registered memory to a NIC. Only the backend knows what the value means: it may be a number or a pointer.
using MemoryKey = std::uint64_t;

/// A registration of memory with one NIC. The keys work on all of that NIC's queue pairs, until this is destroyed.
struct MemoryRegion {
  virtual ~MemoryRegion() = default;

  MemoryKey local_key = 0;   ///< For this side's Sges.
  MemoryKey remote_key = 0;  ///< For a peer's WorkRequests.
  /// The NIC's writes to this memory take another PCIe path than its completions, which may overtake them. The bytes
  /// are visible only once the NIC has then read some of the memory.
  bool needs_flush = false;
};

/// What to register. Work requests on both sides name the bytes by their virtual addresses, and not by offsets.
struct MemoryRequest {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  bool for_peers = false;        ///< Peers may use the remote key.
  bool read_only = false;        ///< Nobody may write the memory. Its pages may not even be writable.
  bool peers_read_only = false;  ///< This side's reads may write the memory, but a peer's writes may not.
  /// For GPU memory: a dma-buf that holds the bytes from `dma_buf_offset` on. The descriptor is closed after the call.
  /// If that registration fails, the engine tries again with no dma-buf, and then stages the data through host memory.
  int dma_buf = -1;
  std::uint64_t dma_buf_offset = 0;
  /// The dma-buf is mapped through the GPU's own PCIe link, so the NIC must reach it by its Data Direct path.
  bool data_direct = false;
  int device = -1;  ///< The GPU that has the memory, or -1 for host memory.
};

/// A scatter-gather entry: one contiguous range of a work request's local bytes.
struct Sge {
  std::uint64_t address = 0;
  std::uint32_t length = 0;
  MemoryKey key = 0;
};

/// One read or write of a contiguous range of remote bytes. A write with no Sges moves nothing, and must succeed
/// whatever its address and key are. The engine tests a new connection with such a write.
struct WorkRequest {
  std::uint64_t address = 0;
  MemoryKey key = 0;
  std::uint16_t sge_count = 0;  ///< The request takes the next this many of the Sges that are posted with its chain.
  bool is_read = false;
  bool is_inline = false;  ///< `post` copies the bytes of this write, and ignores the keys of its Sges.
};

struct Completion {
  enum class Kind : std::uint8_t {
    done,      ///< The oldest outstanding chain of `queue` has finished.
    received,  ///< The other end's write with an immediate has arrived, and its bytes are visible in memory.
    failed,    ///< Something has failed. The engine then destroys these queue pairs, and retries on new ones.
  };

  Kind kind = Kind::done;
  unsigned queue = 0;
  std::uint32_t nbytes = 0;     ///< For `received`: the length of the write.
  std::uint32_t immediate = 0;  ///< For `received`.
  const char* reason = "";      ///< For `failed`. The string must outlive the queue pairs.
};

/// One descriptor through which many sets of queue pairs of one NIC announce their completions. Thread-safe.
class CompletionChannel {
 public:
  virtual ~CompletionChannel() = default;

  /// The descriptor is readable while an event waits.
  virtual int descriptor() const = 0;
  /// Takes the waiting events, and calls each one's `QueueOptions::on_event` with no lock held. It never blocks.
  virtual void dispatch() = 0;
};

struct QueueOptions {
  unsigned count = 1;  ///< How many queue pairs to make.
  unsigned depth = 0;  ///< How many work requests may be outstanding on each. The NIC may grant fewer.
  /// How many writes with an immediate may arrive between two polls. They all come on the first queue pair.
  unsigned receives = 0;
  /// These are the owner's end of a rail, on which the engine never calls `post`, `poll` or `arm`. They should hold no
  /// descriptor, because an owner may serve thousands.
  bool served = false;
  /// If there is a channel, the queue pairs hold no descriptor. The next completion after each `arm` then makes the
  /// channel call `on_event`, possibly while the queue pairs are being destroyed.
  std::shared_ptr<CompletionChannel> channel;
  std::function<void()> on_event;
  /// About how long the NIC resends packets that get no answer, before it reports a failure. 0 is the NIC's default.
  Duration retry_timeout{};
};

/// What the NIC has granted. The engine never exceeds these limits.
struct QueueLimits {
  unsigned depth = 0;               ///< Work requests outstanding on one queue pair.
  unsigned sges = 0;                ///< Sges in one work request.
  unsigned inline_bytes = 0;        ///< Bytes in one inline write.
  std::uint64_t request_bytes = 0;  ///< Bytes in any one work request. The packed path needs at least 64 KiB.
  /// Whether a chain of writes completes only once all its bytes are visible at the target. The engine then ends it
  /// with no read, and a rail needs no order among its requests.
  bool writes_complete_when_visible = false;
  /// If this isn't 0, the NIC controls congestion by itself. A rail then keeps this many bytes in flight, with no
  /// pacing.
  std::uint64_t window_bytes = 0;
  /// How long a rail polls before it sleeps. By default, about as long as the largest slice takes on a slow NIC.
  Duration spin = 100us;
};

/// One end of some reliable, connected queue pairs between two NICs. One thread uses the object at a time.
///
/// The owner's end of a rail is connected and then never polled, so the NIC must serve the other end's reads and writes
/// by itself. Once the destructor has returned, nothing may touch this side's memory through these queue pairs, not
/// even a packet that is still in the network. Cancelling, revoking and failover all rely on that.
class QueuePairs {
 public:
  virtual ~QueuePairs() = default;

  virtual QueueLimits limits() const = 0;
  /// Returns what the other end passes to `connect`. The engine carries it there.
  virtual std::string address() const = 0;
  /// Called once at each end, before that end's first `post`. Both ends have the same number of queue pairs. The
  /// address comes from the network, so this must check it.
  virtual void connect(std::string_view address) = 0;

  /// Posts a chain of work requests, which gets one completion. The spans are valid only during the call. With an
  /// immediate, the last request is a write, and the other end gets a `received` completion for it.
  ///
  /// Each queue pair carries out its requests in order, and separate queue pairs need no order. A read must see the
  /// writes before it on its queue pair: the engine ends a chain of writes with a read, to learn that they have
  /// arrived. A NIC that keeps no such order must grant `writes_complete_when_visible`.
  virtual void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> sges,
                    std::optional<std::uint32_t> immediate) = 0;
  /// Stores completions in `out`, and returns how many. It returns fewer than fit only if there are no more. A dead
  /// link should show as a `failed` completion, but the engine also times out on queue pairs that stay silent.
  virtual std::size_t poll(std::span<Completion> out) = 0;
  /// Returns a descriptor, the same one each time, that the next completion makes readable. A completion that came
  /// before the call need not, so the engine polls once more before it sleeps. With a CompletionChannel, it returns -1.
  virtual int arm() = 0;
};

/// One port of a NIC. Thread-safe. Its regions and queue pairs may outlive the engine's pointer to it, so they must
/// keep alive whatever they need.
class Nic {
 public:
  virtual ~Nic() = default;

  /// The most bytes in one registration, which must be at least 512 KiB. The engine registers a larger buffer in
  /// pieces.
  virtual std::uint64_t largest_region() const = 0;
  virtual std::unique_ptr<MemoryRegion> register_memory(const MemoryRequest& request) = 0;
  virtual std::unique_ptr<QueuePairs> create_queue_pairs(const QueueOptions& options) = 0;

  /// Returns null if each set of queue pairs needs a descriptor of its own.
  virtual std::shared_ptr<CompletionChannel> create_completion_channel() { return nullptr; }
  /// Whether the NIC has a second PCIe function beside a GPU, as a ConnectX-8 has on Grace. See
  /// `MemoryRequest::data_direct`. Such a NIC must have completion channels, and its queue pairs must be able to
  /// connect to their own address.
  virtual bool has_data_direct() const { return false; }
};

}  // namespace crossdock
