#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "engine/os/executor.h"
#include "engine/stream/payload.h"
#include "engine/stream/stream_backend.h"

namespace crossdock {

/// One end of a stream that carries requests one way and replies the other. It works outside the peer's lock.
///
/// An express connection has only small messages, and runs on the endpoint's loop, so they never wait behind bulk data.
class Connection : public os::Task {
 public:
  /// It ends at its next step. Safe under any lock.
  void stop() {
    stopping_ = true;
    wake();
  }
  /// When the peer last showed that it is at work on this connection.
  Instant last_progress() const { return last_progress_.load(std::memory_order_relaxed); }
  void note_progress() { last_progress_.store(Clock::now(), std::memory_order_relaxed); }
  /// Whether any byte has come.
  bool has_heard() const { return has_heard_.load(std::memory_order_relaxed); }

 protected:
  struct Message {
    std::string head;
    Payload payload;
    /// The payload came in, and isn't sent: the head acknowledges it, once it has landed.
    bool acknowledges = false;
    std::shared_ptr<const SubTransfer> sub_transfer;
    bool ready = false;
    bool substituted = false;
  };

  Connection(PeerState& peer, bool express);

  /// Reads what has come, and queues what is to be sent.
  virtual void work() = 0;
  /// The head to send for a message whose payload was cut.
  virtual std::string substitute(const Message& message) = 0;
  /// Whether it can take more bytes from the stream now.
  virtual bool wants_input() const = 0;
  /// Whether the stream's taking more bytes says anything of the peer. A buffer takes them from anyone.
  virtual bool sending_is_progress() const { return false; }
  /// Whether a payload outside `outbox_` or `incoming_` waits for the GPU.
  virtual bool is_landing() const { return false; }
  /// Called once, when the connection touches no memory any more, but for what the subclass itself holds.
  virtual void ended(const Error& why) = 0;

  void attach(std::unique_ptr<Stream> stream);
  /// For a holder's connection, under the peer's lock. The result dials and attaches, and needs no lock.
  std::function<void()> dialler(StreamBackend& backend, const PeerStatus& status, bool express);
  bool attached() const { return stream_ != nullptr; }
  ReadBuffer& input() { return input_.value(); }

  const std::shared_ptr<PeerState> peer_;
  std::deque<Message> outbox_;
  std::optional<Payload> incoming_;
  /// How long to look for more input after the last, before sleeping.
  Duration linger_{};
  /// Not before then does it do anything.
  Instant start_;

 private:
  os::Next step() final;
  os::Next turn();
  void prepare_outbox();
  std::uint64_t send_outbox();
  /// Returns when to look again.
  Instant return_overdue_staging(Instant now);

  std::unique_ptr<Stream> stream_;
  std::optional<ReadBuffer> input_;
  std::uint64_t sent_ = 0;  ///< Of the first message.
  Instant last_activity_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> has_heard_ = false;
  std::atomic<Instant> last_progress_;
};

}  // namespace crossdock
