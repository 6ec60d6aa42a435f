#pragma once

// Channels: the fast path for one thread that posts many writes between the same few buffers. See docs/channels.md.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "crossdock/api.h"
#include "crossdock/error.h"
#include "crossdock/memory.h"
#include "crossdock/span.h"

namespace crossdock {

class ChannelState;

struct ChannelOptions {
  Place place;                      ///< Where the channel's sources are.
  std::uint32_t depth = 256;        ///< How many writes to one target may be posted and not yet polled.
  std::uint32_t max_blocks = 1024;  ///< The most blocks in one write.
};

/// Posts counted writes, and polls them. Only one thread at a time may call `post`, `submit`, `poll` and `arm`. Over
/// `rdma`, the first three take no lock, allocate nothing and involve no other thread.
///
/// Any thread may make the other calls, at any time. They may block and throw.
class CROSSDOCK_API Channel {
 public:
  /// A channel never reuses an id, and no id is 0.
  enum class SourceId : std::uint64_t {};
  enum class TargetId : std::uint64_t {};

  struct Block {
    std::uint64_t source_offset = 0;
    std::uint64_t target_offset = 0;
    std::uint64_t nbytes = 0;
  };

  struct Write {
    SourceId source{};  ///< A write with no blocks needs no source.
    TargetId target{};
    std::span<const Block> blocks;  ///< `post` copies these.
    std::uint32_t counter = 0;      ///< An index into the target's counters.
    std::uint32_t add = 0;          ///< What the counter goes up by once the bytes are visible. With 0, none does.
    std::uint64_t user_data = 0;
  };

  enum class PostResult : std::uint8_t {
    ok,          ///< The write will have exactly one completion. After any other result, it has none.
    queue_full,  ///< Poll, and then post the write again.
    invalid,     ///< An id is unknown, or a block, the counter or `add` is out of range.
    failed,      ///< The target has failed, and `error` says why.
  };

  struct Completion {
    std::uint64_t user_data = 0;
    TargetId target{};
    std::optional<Fault> fault;  ///< Not set if the write has succeeded.
  };

  /// For the engine.
  explicit Channel(std::shared_ptr<ChannelState> state) : state_(std::move(state)) {}

  Channel(Channel&& other) noexcept = default;
  Channel& operator=(Channel other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  ~Channel();

  /// Adds contiguous local memory that writes may read.
  SourceId add_source(const Span& memory);
  /// Connects to contiguous memory of a peer. `counters` are 64-bit words that the same peer has given to
  /// `add_counters`. The call waits for the peer's engine, and not for the thread of the peer's channel.
  TargetId add_target(const RemoteSpan& memory, const RemoteSpan& counters = {});
  /// Lets peers count their writes in these aligned 64-bit words of host or pinned memory. The channel must then be
  /// polled.
  void add_counters(const Span& words);
  /// These two return once no write can read the source any more, or none to the target is left in flight.
  void remove_source(SourceId source);
  void remove_target(TargetId target);

  /// Checks the write and queues it. The write starts at the next `submit` or `poll`, if not before.
  [[nodiscard]] PostResult post(const Write& write) noexcept;
  /// Starts the writes that have been posted.
  void submit() noexcept;
  /// Raises the counters of peers' writes that have arrived. Then stores the completions of this channel's writes in
  /// `out`, and returns how many.
  std::size_t poll(std::span<Completion> out) noexcept;
  /// Returns a descriptor, the same one each time, that becomes readable when `poll` may have more to do or a counter
  /// may have changed. Poll and look at the counters once more before sleeping on it.
  int arm();

  /// Returns why the target has failed, if it has.
  std::optional<Error> error(TargetId target) const;
  /// Returns how writes reach the target: "nic", "gpu" or "transfers".
  std::string path(TargetId target) const;

  /// Cancels the writes in flight, and returns once none can touch local memory. Their completions can still be polled.
  void close();

 private:
  std::shared_ptr<ChannelState> state_;
};

}  // namespace crossdock
