#pragma once

#include "engine/stream/connection.h"
#include "engine/stream/server_host.h"
#include "engine/transport/progress_timer.h"
#include "engine/wire/data_frames.h"
#include "engine/wire/handshake.h"

namespace crossdock {

/// The owner's end of a connection. It checks the key, the access and the range of every request.
class ServerConnection final : public Connection {
 public:
  ServerConnection(PeerState& peer, ServerHost& host, const ConnectionHello& hello, std::unique_ptr<Stream> stream);

  std::uint64_t epoch() const { return epoch_; }

 private:
  void work() override;
  std::string substitute(const Message& message) override;
  bool wants_input() const override;
  void ended(const Error& why) override;

  bool read_request();
  void report_progress();
  Payload resolve(const SliceRequest& request, const Layout& wanted);

  ServerHost& host_;
  std::uint64_t epoch_;
  ProgressTimer reports_;
  SliceStatus verdict_ = SliceStatus::done;  ///< On the last request.
};

}  // namespace crossdock
