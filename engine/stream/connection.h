#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "engine/os/executor.h"
#include "engine/stream/connection_budget.h"
#include "engine/stream/payload.h"
#include "engine/stream/stream_backend.h"

namespace crossdock {

/// One end of a data connection: a task that moves messages over a Stream. Requests go from the holder to the owner,
/// and replies come back. The task moves all bytes outside the peer's lock.
///
/// An express connection carries only small transfers. It runs on the endpoint's loop rather than on the workers, so
/// that those transfers never wait behind bulk data.
///
/// A connection with a budget is asked to close when it has been idle for long, or when another needs its place.
class Connection : public os::Task, private ConnectionBudget::Member {
 public:
  /// Makes the connection end at its next step. Safe under any lock.
  void stop() {
    stopping_ = true;
    wake();
  }
  /// When the peer last showed that it is working on this connection.
  Instant last_progress() const final { return last_progress_.load(std::memory_order_relaxed); }
  void mark_progress() { last_progress_.store(Clock::now(), std::memory_order_relaxed); }
  /// Whether any byte has arrived.
  bool has_received() const { return has_received_.load(std::memory_order_relaxed); }

  /// Whether the connection may be given slices. An extra one may only once the owner has admitted it.
  virtual bool has_joined() const { return true; }
  /// Whether the connection should close once no reply is owed.
  bool is_closing() const { return closing_.load(std::memory_order_relaxed); }

 protected:
  struct Message {
    std::string header;
    Payload payload;
    /// The payload was received, and is not sent. The header acknowledges the payload once that has been unpacked.
    bool is_ack = false;
    std::shared_ptr<const SubTransfer> sub_transfer;  ///< Only a holder's messages have one.
    bool ready = false;                               ///< The message can be sent now.
    bool header_replaced = false;
  };

  /// `budget` may be null.
  Connection(PeerState& peer, ConnectionKind kind, ConnectionBudget* budget);

  /// Reads what has arrived, and adds messages to `send_queue_`. Throwing ends the connection.
  virtual void process() = 0;
  /// Returns the header to send instead of the message's own, because its payload has been aborted.
  virtual std::string replacement_header(const Message& message) = 0;
  /// Called once, when the message at that position of `send_queue_` has been compressed. Its header must then say so.
  virtual void announce_frame(std::size_t /*position*/) {}
  /// Whether the connection can take more bytes from the stream now.
  virtual bool wants_input() const = 0;
  /// Whether sending counts as the peer's progress. By default it doesn't, since buffers take bytes for a frozen peer.
  virtual bool sending_is_progress() const { return false; }
  /// Whether the subclass holds a payload that waits for the GPU.
  virtual bool is_unpacking() const { return false; }
  /// Whether the subclass waits for the peer's reply.
  virtual bool awaits_reply() const { return false; }
  /// Called once, with no lock held. By then only the payloads that the subclass holds can touch user memory.
  virtual void on_ended(const Error& why) = 0;

  void attach(std::unique_ptr<Stream> stream);
  bool attached() const { return stream_ != nullptr; }
  ReadBuffer& input() { return input_.value(); }
  /// Called at each step. At the first, it takes a place in the budget, and throws if there is none. Connections with
  /// the same `peer` have one share between them.
  void enter_budget(const void* peer);
  void ask_to_close() final;

  const std::shared_ptr<PeerState> peer_;
  std::deque<Message> send_queue_;
  std::optional<Payload> incoming_;  ///< The payload that is being received.
  /// How long the task polls after the last byte has moved, before it sleeps.
  Duration spin_time_{};
  /// The task does nothing before this time.
  Instant start_at_;

 private:
  os::Next step() final;
  os::Next run_step();
  void prepare_messages();
  /// Returns how many bytes were sent.
  std::uint64_t send_messages();
  /// Asks an idle connection to close, and ends it if it then stays open. Returns when to check again.
  Instant check_idleness(Instant now);
  /// Returns when the next chunk will be overdue.
  Instant release_overdue_chunks(Instant now);

  const ConnectionKind kind_;
  ConnectionBudget* const budget_;
  std::unique_ptr<Stream> stream_;
  std::optional<ReadBuffer> input_;
  std::uint64_t sent_ = 0;  ///< Bytes of the first message in `send_queue_`.
  Instant last_activity_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> has_received_ = false;
  std::atomic<Instant> last_progress_;
  std::atomic<bool> closing_ = false;
  Instant idle_check_at_;
  ConnectionBudget::Lease lease_;
};

}  // namespace crossdock
