#pragma once

#include <array>
#include <atomic>
#include <future>
#include <list>
#include <mutex>
#include <thread>

#include "engine/ep/membership.h"
#include "engine/os/clock.h"

namespace crossdock::ep {

/// The thread that does for the stages what they can't: it turns their commands into writes to other nodes, watches
/// whether peers live, and spreads the news of a failure. It touches only host memory, and never calls CUDA.
class Proxy {
 public:
  Proxy(Endpoint& endpoint, const Membership& membership);
  /// Without `finish`, it drops what is unsent, and tries only briefly to tell the peers.
  ~Proxy();

  /// Finishes what it has been told to send, and tells the peers that this rank has gone.
  void finish(const Poll& poll);

  /// How many parcels it has sent.
  std::int64_t commands() const { return commands_; }
  /// What went wrong with the transfers to that rank, if anything did.
  std::string trouble_with(int rank) const;

 private:
  struct Flight {
    Transfer transfer;
    int rank;
    /// For a parcel: the flag that follows it.
    int slot = -1;
    Word flag = 0;
    bool is_pulse = false;
  };
  /// What has been heard from a rank.
  struct Liveness {
    Word pulses = 0;
    Word heartbeats = 0;
    /// Since its last sign of life. A count, and no time, so that a stop of this process makes no rank silent.
    std::int64_t unanswered = 0;
    std::optional<Transfer> answer;  ///< This rank's last heartbeat to it.
  };
  class Bell;

  void live();
  void say_farewell();
  /// These return whether they did anything.
  bool obey();
  bool land();
  void watch_peers(Instant now);
  /// Notes the rank's signs of life, and returns whether it has sent a pulse since the last call.
  bool listen_to(int rank);
  void spread_news();
  void send_tokens(int slot, Word flag);
  void send_sums(int slot, Word flag);
  void send(int rank, std::int64_t from, std::int64_t to, std::int64_t head_bytes,
            const std::vector<std::int64_t>& tokens, int slot, Word flag);
  void tell(int rank, std::size_t offset, Word value, bool adds);
  RemoteSpan own_word_at(int rank, std::size_t array) const;
  void track(Flight flight);
  void give_up(int rank, const Error& why);
  bool is_lost(int rank) const;
  const Membership::Member& member(int rank) const { return membership_.members[static_cast<std::size_t>(rank)]; }

  Endpoint& endpoint_;
  const Membership& membership_;
  const Geometry& geometry_;
  const Shape& shape_;
  Desk& desk_;
  char* const relay_;
  const std::shared_ptr<Bell> bell_;

  std::list<Flight> flights_;
  std::array<Word, kSlots> obeyed_{};
  std::vector<std::array<Word, kSlots>> raised_;  ///< What this rank's flags are in each rank's relay.
  bool told_failure_ = false;
  Word last_waiting_ = 0;
  const Duration watch_interval_;
  Instant next_watch_;
  std::vector<Liveness> liveness_;

  std::atomic<std::int64_t> commands_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> hurrying_ = false;
  std::promise<void> ended_;
  mutable std::mutex mutex_;
  std::vector<std::string> troubles_;
  std::thread thread_;
};

}  // namespace crossdock::ep
