#pragma once

// A channel's writes where neither a NIC nor a GPU reaches the target directly. Each is an ordinary transfer.

#include <list>

#include "crossdock/channel.h"
#include "engine/channel/wakeup.h"
#include "engine/initiator/send_state.h"

namespace crossdock {

/// For a span of one run: its ticket, and where in that ticket it starts.
inline const std::shared_ptr<RemoteState>& remote_of(const RemoteSpan& run) {
  return run.sources()[run.layout().patterns().front().tag];
}
inline std::uint64_t offset_of(const RemoteSpan& run) { return run.layout().patterns().front().base; }

/// A target, as ordinary transfers reach it. Immutable.
struct TargetSpans {
  std::shared_ptr<SendState> send;  ///< Keeps the peer alive.
  RemoteSpan memory;
  RemoteSpan counters;
};

/// A write whose blocks have been turned into spans.
struct SpanWrite {
  /// `source` may be null if the write has no blocks.
  SpanWrite(const Channel::Write& its_write, const Span* source, std::shared_ptr<const TargetSpans> its_target);

  /// Leaves only the counter to be raised.
  void drop_bytes();

  Channel::Write write;  ///< It has no blocks.
  std::shared_ptr<const TargetSpans> target;
  Span from;
  RemoteSpan to;
};

/// Throws std::invalid_argument if a region, a remote or the endpoint is closed.
Transfer start_transfer(const SpanWrite& write);

/// Told of each write that has ended, under the channel's lock. `error` is null if the write has succeeded.
using WriteEnded = std::function<void(const Channel::Write& write, const Error* error)>;
using WriteFilter = std::function<bool(const Channel::Write&)>;

/// Used under the channel's lock.
class TransferWrites {
 public:
  TransferWrites(std::shared_ptr<ChannelWakeup> wakeup, WriteEnded on_ended)
      : wakeup_(std::move(wakeup)), on_ended_(std::move(on_ended)) {}

  void start(const SpanWrite& write);
  bool empty() const { return inflight_.empty(); }
  /// Reports the writes that have ended.
  void progress();

  bool any_of(const WriteFilter& chosen) const;
  /// Asks those writes to end, which they do soon, whatever the peer does.
  void request_cancel(const WriteFilter& chosen) const;

 private:
  struct Inflight {
    Channel::Write write;
    Transfer transfer;
  };

  const std::shared_ptr<ChannelWakeup> wakeup_;
  const WriteEnded on_ended_;
  std::list<Inflight> inflight_;
};

}  // namespace crossdock
