#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <vector>

#include "engine/rdma/nic_set.h"

namespace crossdock::testing {

/// The network of the transport "faulty", which joins the endpoints of this process while it lives. Each has two NICs.
/// It does all that the contract in nic.h allows: it delays chains by a seeded amount, reorders them across queues, and
/// fails them on request. It fails the test if a work leaves its registered memory.
class FaultyFabric {
 public:
  static constexpr const char* kTransport = "faulty";

  enum class Mishap : std::uint8_t {
    lost,
    half_done,
    unacknowledged,
    /// Its writes stay in the network until `deliver_stragglers`.
    straggles,
  };

  struct Plan {
    unsigned seed = 0;
    Duration most_delay = 100us;
    std::uint64_t largest_region = -1ULL;
    std::uint64_t work_bytes = 1 << 30;
    unsigned depth = 64;
    Distances distances{};
    /// Of the first endpoint's NICs, and of later ones'.
    std::array<std::array<std::uint8_t, 2>, 2> families{};
    /// Whether the NICs can register it.
    std::function<bool(const MemoryRequest&)> pins = [](const MemoryRequest&) { return true; };
    std::function<void(std::uint64_t to, std::uint64_t from, std::size_t)> copy;
  };

  explicit FaultyFabric(Plan plan);
  ~FaultyFabric();

  /// Positions count the chains that carry bytes, from this call on.
  void fail_at(std::uint64_t position, Mishap mishap);
  /// Whether that has happened.
  bool struck();
  /// The next such chain, and so its queue, waits for `resume`.
  void stall_next();
  /// Whether that chain has been posted.
  bool stalls();
  void resume();
  /// They land if the queues that they were sent to still exist.
  void deliver_stragglers();
  void set_cut(std::size_t nic, bool cut);
  /// Every chain with a longer segment is lost, as behind a switch with too small an MTU.
  void lose_all_above(std::uint64_t nbytes);
  /// Its chains go one at a time, and each takes this long.
  void slow_down(std::size_t nic, Duration each);
  /// How many chains with bytes have been carried.
  std::uint64_t carried();
  std::size_t registrations();
  /// The registrations through which a peer can reach that byte.
  std::vector<MemoryRequest> keys_to(std::uint64_t address);
  /// The names of the threads that have registered memory, or made or destroyed queues.
  std::set<std::string> blocked_threads();

 private:
  class EndpointInfo;
  class End;
  class Key;
  struct Chain;
  struct Straggler {
    std::uint64_t end;
    std::uint64_t address;
    std::string bytes;
  };

  void run();
  void note_blocking_call();
  void carry(End& from, unsigned queue, const Chain& chain);
  void check(std::uint32_t key, std::uint64_t address, std::uint64_t length, bool by_peer, bool writes) const;

  Plan plan_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::mt19937 random_;
  std::map<std::uint64_t, End*> ends_;
  std::map<std::uint32_t, MemoryRequest> keys_;
  std::set<std::string> blocked_threads_;
  std::uint32_t last_id_ = 0;
  std::size_t endpoints_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t carried_ = 0;
  std::uint64_t doomed_ = -1ULL;
  std::uint64_t stalled_ = -1ULL;
  std::uint64_t most_bytes_ = -1ULL;
  Mishap mishap_ = Mishap::lost;
  bool struck_ = false;
  std::vector<Straggler> stragglers_;
  std::array<bool, 2> cut_{};
  std::array<Duration, 2> slowness_{};
  std::array<Instant, 2> busy_until_{};
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace crossdock::testing
