#pragma once

#include <deque>
#include <vector>

#include "engine/stream/connection.h"
#include "engine/wire/control_frames.h"
#include "engine/wire/data_frames.h"

namespace crossdock {

class StreamLink;

/// A bounded part of a sub_transfer, within one ticket.
struct Slice {
  std::shared_ptr<const SubTransfer> sub_transfer;
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
};

/// The holder's end of a connection. It takes slices from its link, and tells it how each ended.
class ClientConnection final : public Connection {
 public:
  /// Under the peer's lock. It dials at `start`.
  ClientConnection(StreamLink& link, LinkHost& host, StreamBackend& backend, bool express, Instant start);

 private:
  struct Arrival {
    SliceStatus status;
    Payload payload;
    std::shared_ptr<const SubTransfer> sub_transfer;
  };

  void work() override;
  std::string substitute(const Message& message) override;
  bool wants_input() const override { return true; }
  bool sending_is_progress() const override { return outbox_.size() == unanswered_.size(); }
  bool is_landing() const override { return !arrivals_.empty(); }
  void ended(const Error& why) override;

  bool read_reply();
  std::vector<SliceStatus> collect_landed();
  void queue(const Slice& slice);
  Payload payload_of(const Slice& slice);

  StreamLink& link_;
  std::function<void()> dial_;
  std::deque<Slice> unanswered_;
  std::deque<Arrival> arrivals_;  ///< Answered, and perhaps still being unpacked.
};

}  // namespace crossdock
