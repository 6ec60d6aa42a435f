#pragma once

#include <deque>
#include <vector>

#include "engine/stream/connection.h"
#include "engine/stream/dialler.h"
#include "engine/stream/slice.h"
#include "engine/wire/control_frames.h"
#include "engine/wire/data_frames.h"

namespace crossdock {

class StreamLink;

/// The holder's end of a data connection. It takes slices from its link, and tells the link how each slice has ended.
class ClientConnection final : public Connection {
 public:
  /// Called under the peer's lock. The connection dials once it has been woken, but not before `start`.
  ClientConnection(StreamLink& link, LinkHost& host, StreamBackend& backend, ConnectionKind kind, Instant start);

  bool has_joined() const override { return joined_.load(std::memory_order_relaxed); }

 private:
  struct AwaitedSlice : Slice {
    std::uint64_t saved_bytes = 0;
  };
  struct RepliedSlice {
    SliceOutcome outcome;
    Payload payload;
    std::shared_ptr<const SubTransfer> sub_transfer;
  };

  void process() override;
  std::string replacement_header(const Message& message) override;
  void announce_frame(std::size_t position) override;
  bool wants_input() const override { return true; }
  /// While no whole request has been sent, the peer owes no reply, and sending is the only progress to be seen.
  bool sending_is_progress() const override { return send_queue_.size() == awaiting_reply_.size(); }
  bool is_unpacking() const override { return !replied_.empty(); }
  bool awaits_reply() const override { return !awaiting_reply_.empty() || !replied_.empty(); }
  void on_ended(const Error& why) override;

  /// Takes the header of the next reply, if it has arrived, and handles the reports before it.
  std::optional<SliceReply> next_reply();
  /// Returns false if no whole header of a reply has arrived.
  bool read_reply();
  /// Returns the outcomes of the oldest slices that have a reply and whose data is in place.
  std::vector<SliceOutcome> collect_finished();
  void queue(const Slice& slice);
  Payload payload_of(const Slice& slice);

  StreamLink& link_;
  const Dialler dialler_;
  TicketProver handles_;
  std::atomic<bool> joined_;
  std::deque<AwaitedSlice> awaiting_reply_;  ///< Includes the slices whose requests are still in `send_queue_`.
  std::deque<RepliedSlice> replied_;         ///< A read's data may still be on its way to the GPU.
};

}  // namespace crossdock
