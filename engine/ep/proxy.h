#pragma once

// The CPU thread that does for the stages what a kernel cannot: it calls the endpoint.

#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "engine/ep/messenger.h"

namespace crossdock::ep {

/// The proxy's thread runs the Messenger and the Liveness, and sleeps when neither has work. It needs no SM, unless
/// the driver's copies stand in for a NIC, or a transfer between relays on GPUs has to be staged after a NIC has
/// failed.
class Proxy {
 public:
  Proxy(Endpoint& endpoint, const Membership& membership);
  /// Unless `finish` has been called, this drops unsent messages, and tries only briefly to tell the peers.
  ~Proxy();

  /// For a stage on the host, which has stored a command, a failure or a mask. The calling thread itself starts the
  /// command's messages, since waking the proxy's thread takes longer than posting them.
  void wake();
  /// Sends what the stages have commanded so far, tells the peers that this rank has left, and ends the thread.
  void finish(const Poll& poll);

  ProxyStats stats() const;
  /// What went wrong with the transfers to that rank, or an empty string.
  std::string transfer_error(int rank) const { return liveness_.transfer_error(rank); }

 private:
  /// Returns once the proxy has been told to stop, and either has nothing left to send or is being destroyed.
  void run();
  /// Waits briefly for what is in flight, so that the peers do hear of the departure.
  void drain();
  // These two return whether they found any work.
  bool poll_commands();
  bool poll(Instant now);
  bool is_idle();
  /// Sleeps until there may be work, or for that long at most.
  void sleep(Duration longest);

  const std::shared_ptr<Doorbell> doorbell_ = std::make_shared<Doorbell>();
  const bool polls_for_commands_;
  Liveness liveness_;
  std::mutex messenger_mutex_;
  const std::unique_ptr<Messenger> messenger_;
  std::atomic<bool> has_stepped_ = false;  ///< There has been a command since the last check of liveness.

  std::atomic<bool> stopping_ = false;
  std::atomic<bool> aborting_ = false;
  std::promise<void> ended_;
  std::thread thread_;
};

}  // namespace crossdock::ep
