#pragma once

// All that the engine asks of a NIC. Failures throw Error, with the remedy if there is one.

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace crossdock {

/// Registered memory, until it is destroyed.
struct MemoryRegion {
  virtual ~MemoryRegion() = default;

  std::uint32_t local = 0;
  std::uint32_t remote = 0;
};

struct MemoryRequest {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  bool for_peers = false;
  bool read_only = false;
  /// This side's works may write to it, but no peer's.
  bool peers_read_only = false;
  /// If set, the memory is this dma-buf's, from `dma_buf_offset` on.
  int dma_buf = -1;
  std::uint64_t dma_buf_offset = 0;
};

/// Local bytes of a work request.
struct Sge {
  std::uint64_t address = 0;
  std::uint32_t length = 0;
  std::uint32_t key = 0;
};

/// One read or write of adjacent remote bytes.
struct WorkRequest {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  std::uint16_t segments = 0;  ///< It takes this many from its chain's list.
  bool reads = false;
  bool inlined = false;  ///< The bytes are copied as it is posted, and need no key.
};

struct Completion {
  enum class Kind : std::uint8_t { done, arrival, failed };

  Kind kind = Kind::done;
  unsigned queue = 0;
  std::uint32_t nbytes = 0;  ///< Of an arrival, with its tag.
  std::uint32_t tag = 0;
  const char* why = "";  ///< Of a failure, after which the queues are of no more use.
};

struct QueueShape {
  unsigned count = 1;
  unsigned depth = 0;     ///< Works outstanding on each; the NIC may grant fewer.
  unsigned arrivals = 0;  ///< Tagged writes that may come between two polls, on the first queue.
};

struct QueueLimits {
  unsigned depth = 0;
  unsigned gather = 0;  ///< Segments of one work.
  unsigned inline_bytes = 0;
  std::uint64_t work_bytes = 0;
};

/// One end of some reliable queues between two NICs. One thread uses it at a time. Once it has been destroyed, which
/// may block, nothing touches memory on this side through it.
class QueuePairs {
 public:
  virtual ~QueuePairs() = default;

  virtual QueueLimits limits() const = 0;
  /// What the other end needs for `join`.
  virtual std::string card() const = 0;
  virtual void join(std::string_view card) = 0;

  /// A queue carries out its works in order, and reports one completion for each chain. With a tag, the last work is
  /// a write, and the other end learns of its arrival.
  virtual void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> segments,
                    std::optional<std::uint32_t> tag) = 0;
  virtual std::size_t poll(std::span<Completion> room) = 0;
  /// The descriptor that the next completion makes readable. Poll once more before sleeping on it.
  virtual int arm() = 0;
};

/// One port. Thread-safe. What it makes keeps it alive.
class Nic {
 public:
  virtual ~Nic() = default;

  /// The most bytes in one registration.
  virtual std::uint64_t largest_region() const = 0;
  virtual std::unique_ptr<MemoryRegion> pin(const MemoryRequest& request) = 0;
  virtual std::unique_ptr<QueuePairs> open(const QueueShape& shape) = 0;
};

}  // namespace crossdock
