#pragma once

#include "engine/stream/connection.h"
#include "engine/stream/server_host.h"
#include "engine/transport/progress_timer.h"
#include "engine/wire/data_frames.h"
#include "engine/wire/handshake.h"

namespace crossdock {

/// The owner's end of a data connection. It checks the handle, the access and the range of every request.
class ServerConnection final : public Connection {
 public:
  ServerConnection(PeerState& peer, ServerHost& host, const ConnectionHello& hello, const Key& pairing_key,
                   std::unique_ptr<Stream> stream, ConnectionBudget* budget);

  std::uint64_t epoch() const { return epoch_; }

 private:
  void process() override;
  std::string replacement_header(const Message& message) override;
  void announce_frame(std::size_t position) override;
  bool wants_input() const override;
  void on_ended(const Error& why) override;

  /// Returns false if the request's header and patterns have not all arrived.
  bool read_request();
  /// Tells the holder now and then that a slow request is still arriving.
  void report_progress();
  /// Finds the request's memory, and sets `status_`. The payload of a refused request discards its data.
  Payload resolve(const SliceRequest& request, const Layout& wanted);
  SliceStatus denial() const { return host_.endpoint_is_closing() ? SliceStatus::owner_gone : SliceStatus::denied; }

  ServerHost& host_;
  std::uint64_t epoch_;
  TicketProver handles_;
  ProgressTimer progress_timer_;
  bool has_asked_to_close_ = false;
  SliceStatus status_ = SliceStatus::done;  ///< Of the request that was read last.
};

}  // namespace crossdock
