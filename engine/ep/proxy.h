#pragma once

#include <array>
#include <atomic>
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
  /// Finishes what it has been told to send, and tells the peers that this rank has gone.
  ~Proxy();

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
  class Bell;

  void live();
  /// These return whether they did anything.
  bool obey();
  bool land();
  void watch_peers(Instant now);
  void spread_news();
  void send_tokens(int slot, Word flag);
  void send_sums(int slot, Word flag);
  void send(int rank, std::int64_t from, std::int64_t to, std::int64_t head_bytes,
            const std::vector<std::int64_t>& tokens, int slot, Word flag);
  void tell(int rank, std::size_t offset, Word value, bool adds);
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
  Instant next_watch_;

  std::atomic<std::int64_t> commands_ = 0;
  std::atomic<bool> stopping_ = false;
  mutable std::mutex mutex_;
  std::vector<std::string> troubles_;
  std::thread thread_;
};

}  // namespace crossdock::ep
