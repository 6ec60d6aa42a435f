#pragma once

#include "engine/core/messages/frames.h"
#include "engine/core/messages/lane.h"
#include "engine/core/progress_timer.h"
#include "engine/core/protocol.h"

namespace crossdock {

/// The owner's end of a lane. It checks the key, the access and the range of every request.
class ServedLane final : public Lane {
 public:
  ServedLane(std::shared_ptr<PeerState> peer, const LaneHello& hello, std::unique_ptr<Stream> stream);

  std::uint64_t epoch() const { return epoch_; }

 private:
  void work() override;
  std::string substitute(const Message& message) override;
  bool wants_input() const override;
  void ended(const Error& why) override;

  bool read_request();
  void report_progress();
  Payload resolve(const Request& request, const Layout& wanted);

  std::uint64_t epoch_;
  ProgressTimer reports_;
  Status verdict_ = Status::done;  ///< On the last request.
};

}  // namespace crossdock
