#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "engine/transport/framed_stream.h"
#include "engine/wire/protocol.h"

namespace crossdock {

class Session;
struct PeerState;

/// Either an error, or a frame and the session that brought it.
struct Answer {
  std::optional<Error> error;
  Session* session = nullptr;
  Frame* frame = nullptr;
};

struct Call {
  CallKind kind;
  std::string body;
  /// Runs once, under the endpoint's lock, unless the call is abandoned. Null afterwards.
  std::function<void(const Answer&)> answered;
  Instant made;
  std::uint64_t number = 0;  ///< Given when it is first sent.
  std::uint64_t ordinal = 0;
  bool persistent = false;  ///< It outlasts the timeout.
};

/// An endpoint's calls to one peer. They survive a broken connection: the peer drops what it has seen, and repeats its
/// answer. Used under the endpoint's lock.
class Caller {
 public:
  explicit Caller(PeerState& peer) : peer_(peer) {}

  /// Dials if need be. Never answers before it returns.
  std::shared_ptr<Call> call(CallKind kind, std::string body, std::function<void(const Answer&)> answered);
  /// It will not be sent again; if it has been sent, it may still be applied.
  void abandon(Call& call);

  /// Sends what the windows allow.
  void pump();
  /// For a new session.
  void resend();
  void on_answer(Session& session, Frame& frame);

  void fail_all(const Error& error);
  /// The peer has forgotten us, and with that which ordered calls it has applied.
  void fail_unrepeatable(const Error& error);
  /// Fails the calls made before `time`, but for persistent ones. Returns whether there were any of either kind.
  bool fail_older(Instant time, const Error& error);

  bool busy() const { return unanswered_ > 0; }
  /// When an answer last came, or a long frame last grew in either direction.
  Instant last_answer() const { return last_answer_; }
  void note_progress(Instant now) { last_answer_ = now; }
  /// Since when there have been calls to answer, abandoned ones included; kNever if there are none now.
  Instant awaited_since() const { return busy() ? awaited_since_ : kNever; }

 private:
  struct Window {
    std::deque<std::shared_ptr<Call>> waiting;
    std::map<std::uint64_t, std::shared_ptr<Call>> sent;
    std::uint64_t ordinal = 0;
  };

  Window& window_of(CallKind kind) { return windows_[is_ordered(kind) ? 1 : 0]; }
  bool has_room(CallKind kind);
  void transmit(const Call& call);
  void settle(Call& call, const Answer& answer);
  void fail_if(const std::function<bool(const Call&)>& chosen, const Error& error);

  PeerState& peer_;
  std::array<Window, 2> windows_;
  std::size_t unanswered_ = 0;
  Instant last_answer_;
  Instant awaited_since_;
};

}  // namespace crossdock
