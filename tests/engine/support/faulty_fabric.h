#pragma once

// A NIC backend in software, which tests make misbehave.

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

/// The network of the transport "faulty", which connects the endpoints of this process while the object lives. Each
/// endpoint has two NICs. The fabric does all that nic.h allows: it delays chains by a seeded amount, reorders them
/// across queue pairs, and fails them on request. It fails the test if a work request leaves its registered memory.
class FaultyFabric {
 public:
  static constexpr const char* kTransport = "faulty";
  /// A second backend on the same NICs.
  static constexpr const char* kOtherTransport = "faulty2";

  enum class Failure : std::uint8_t {
    lost,            ///< No byte moves.
    half_done,       ///< The first half of each Sge moves.
    unacknowledged,  ///< Every byte moves, but the chain is reported as failed.
    /// The chain's writes stay in the network until `deliver_delayed_writes`.
    delayed,
  };

  struct Options {
    unsigned seed = 0;
    Duration max_delay = 100us;
    std::uint64_t largest_region = -1ULL;
    std::uint64_t request_bytes = 1 << 30;
    unsigned depth = 64;
    /// If this is set, a chain that mixes writes with a read fails the test.
    bool writes_complete_when_visible = false;
    Distances distances{};
    /// The families of the first endpoint's NICs, and then those of every later endpoint's.
    std::array<std::array<std::uint8_t, 2>, 2> families{};
    /// Whether the NICs can register that memory.
    std::function<bool(const MemoryRequest&)> can_register = [](const MemoryRequest&) { return true; };
    /// How the NICs move bytes. The default is memcpy.
    std::function<void(std::uint64_t to, std::uint64_t from, std::size_t)> copy;
    /// Called by each thread that destroys queue pairs.
    std::function<void()> on_destroy_queue_pairs = [] {};
  };

  explicit FaultyFabric(Options fabric_options);
  ~FaultyFabric();

  /// Fails one chain. Positions count the chains that carry bytes, from this call on.
  void fail_at(std::uint64_t position, Failure failure);
  /// Whether the chain that `fail_at` named has failed.
  bool has_failed();
  /// Makes the next chain that carries bytes, and so its queue pair, wait for `resume`.
  void stall_next();
  /// Whether the chain that `stall_next` named has been posted.
  bool has_stalled();
  void resume();
  /// Each delayed write arrives if the queue pairs that it was sent to still exist.
  void deliver_delayed_writes();
  void set_link_down(std::size_t nic, bool down);
  /// Loses every chain that has a longer Sge, as a switch with too small an MTU would.
  void lose_all_above(std::uint64_t nbytes);
  /// Makes the NIC carry one chain at a time, each of which takes this long.
  void slow_down(std::size_t nic, Duration each);
  /// How many chains with bytes have been carried.
  std::uint64_t carried();
  std::size_t registrations();
  /// The registrations through which a peer can reach that byte.
  std::vector<MemoryRequest> keys_to(std::uint64_t address);
  /// The names of the threads that have registered memory, or made or destroyed queue pairs.
  std::set<std::string> blocking_callers();

 private:
  class FakeNic;
  class FakeQueuePairs;
  class FakeRegion;
  struct Chain;
  struct DelayedWrite {
    std::uint64_t end;
    std::uint64_t address;
    std::string bytes;
  };

  void run();
  void record_blocking_call();
  void carry(FakeQueuePairs& from, unsigned queue, const Chain& chain);
  void check(MemoryKey key, std::uint64_t address, std::uint64_t length, bool by_peer, bool writes) const;

  Options options_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::mt19937 random_;
  std::map<std::uint64_t, FakeQueuePairs*> queue_pairs_;
  std::map<MemoryKey, MemoryRequest> keys_;
  std::set<std::string> blocking_callers_;
  std::uint64_t last_id_ = 1ULL << 40;  ///< No key fits 32 bits.
  std::size_t endpoints_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t carried_ = 0;
  std::uint64_t failing_position_ = -1ULL;
  std::uint64_t stalled_position_ = -1ULL;
  std::uint64_t max_sge_bytes_ = -1ULL;
  Failure failure_ = Failure::lost;
  bool has_failed_ = false;
  std::vector<DelayedWrite> delayed_writes_;
  std::array<bool, 2> link_down_{};
  std::array<Duration, 2> time_per_chain_{};
  std::array<Instant, 2> busy_until_{};
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace crossdock::testing
