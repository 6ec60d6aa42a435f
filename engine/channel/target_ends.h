#pragma once

// A channel's target has an end in each of the two endpoints. When either end stops, it tells the other why.

#include <map>
#include <memory>
#include <mutex>

#include "engine/channel/channel_calls.h"
#include "engine/initiator/send_state.h"

namespace crossdock {

class TargetEnds;

/// A task on the connect pool, which sleeps until the end is stopped. It then releases the end's queue pair, tells the
/// peer, and finishes. None of that needs the channel's thread. Thread-safe.
class TargetEnd : public os::Task {
 public:
  TargetEnd(TargetEnds& ends, TargetSide side, std::uint64_t id);

  TargetSide side() const { return side_; }
  std::uint64_t id() const { return id_; }

  /// Makes the end finish soon. The first reason stands, unless it is only `Fault::failed`: a NIC can't tell a revoke
  /// or a dead peer from a broken link. Safe under any lock.
  void stop(const Error& why);
  /// Returns once the end has finished, without waiting for the peer. The caller holds no lock, not even the channel's.
  void stop_now(const Error& why);
  /// Not set until the end is stopped.
  std::optional<Error> reason() const;

 protected:
  // These four run one at a time, and with no lock of the lock order held.
  /// Runs at each wake until the end is stopped. What it throws stops the end.
  virtual void serve() {}
  /// Whether the peer has yet to hear something through this end. It is polled for a moment before `release`.
  virtual bool lingers() { return false; }
  /// Makes sure that nothing touches local memory through this end. Returns whether writes may still be on their way to
  /// the peer.
  virtual bool release() = 0;
  virtual void finish(const Error& /*why*/) {}

  /// Calls the function in turn with those four. If the end has been stopped, it throws the reason instead.
  void unless_stopped(const std::function<void()>& function);
  TargetEnds& ends() const { return *ends_; }

 private:
  friend class TargetEnds;

  os::Next step() final { return advance(false); }
  os::Next advance(bool at_once);
  void tell_peer(bool writes_on_their_way);
  // These two run under the peer's lock.
  void call_detach(bool writes_on_their_way);
  void on_detached(const RpcReply& reply, bool writes_on_their_way);

  const std::shared_ptr<TargetEnds> ends_;  ///< Keeps the peer alive.
  const TargetSide side_;
  const std::uint64_t id_;

  mutable std::mutex reason_mutex_;
  /// Not an Error, whose copies share their text by a count that ThreadSanitizer can't see.
  std::optional<std::pair<Fault, std::string>> reason_;
  bool peer_knows_ = false;  ///< Guarded by the peer's lock.
  std::atomic<bool> released_ = false;
  std::atomic<bool> answered_ = false;

  std::mutex turn_;  ///< It comes before the channel's lock, and guards the rest.
  Instant linger_deadline_ = kNever;
  Instant answer_deadline_;
  bool finished_ = false;
};

/// The channels' part of one peer: the ends, on both sides, of the targets between that peer and this endpoint. Used
/// under the peer's lock.
class TargetEnds {
 public:
  TargetEnds(Pairing& pairing, SendState& send) : pairing_(pairing), send_(send) {}

  // These three need no lock.
  Pairing& pairing() const { return pairing_; }
  PeerState& peer() const { return pairing_.peer(); }
  SendState& send() const { return send_; }

  /// Throws if there are too many.
  void add(const std::shared_ptr<TargetEnd>& end);
  /// Returns null if there is no such end.
  std::shared_ptr<TargetEnd> find(TargetSide side, std::uint64_t id) const;
  void on_detach(const IncomingCall& call, const DetachCall& arguments);

  /// A target outlives a control connection. But the peer may have died, which only a call shows.
  void on_session_lost();
  void on_peer_lost(const Error& error);
  /// Drops the ends, after the endpoint's threads have stopped.
  void clear();

 private:
  friend class TargetEnd;
  using Ends = std::map<std::pair<TargetSide, std::uint64_t>, std::shared_ptr<TargetEnd>>;

  void remove(const TargetEnd& end);

  Pairing& pairing_;
  SendState& send_;
  Ends ends_;
  bool probing_ = false;
};

}  // namespace crossdock
