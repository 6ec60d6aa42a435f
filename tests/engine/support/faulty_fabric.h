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

/// The network of the transport "faulty", which connects the endpoints of this process while the object lives. The
/// NICs take descriptors as verbs does. The fabric does all that nic.h allows: it delays chains by a seeded amount,
/// reorders them across queue pairs, and fails them on request. It fails the test if a work request leaves its
/// registered memory.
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
    std::size_t nics = 2;  ///< Of each endpoint.
    Distances distances{};
    /// If this is set, `distances` is only for the first endpoint's memory.
    std::optional<Distances> later_distances;
    /// Whether a NIC reaches only the NICs of its own number, as in a network with no spine.
    bool rail_only = false;
    NicMask refusing = 0;  ///< These NICs register nothing of 1 MiB or more.
    /// These NICs of the first endpoint, and then of every later one, are not active until `bring_up_late_nics`.
    std::array<NicMask, 2> late{};
    /// Whether the NICs have Data Direct. Host memory of 1 MiB or more then needs a flush too, so that no GPU is
    /// needed.
    bool data_direct = false;
    /// The families of the first endpoint's NICs, and then those of every later endpoint's.
    std::array<std::array<std::uint8_t, kMaxNics>, 2> families{};
    /// Whether the NICs can register that memory.
    std::function<bool(const MemoryRequest&)> can_register = [](const MemoryRequest&) { return true; };
    /// How the NICs move bytes. The default is memcpy.
    std::function<void(std::uint64_t to, std::uint64_t from, std::size_t)> copy;
    /// Called by each thread that destroys queue pairs.
    std::function<void()> on_destroy_queue_pairs = [] {};
  };

  explicit FaultyFabric(Options fabric_options);
  ~FaultyFabric();

  /// From now on, positions count the chains that carry calls and their replies, and not those that carry data.
  void aim_at_calls();
  /// Fails one chain. Positions count the chains that carry bytes, from this call on.
  void fail_at(std::uint64_t position, Failure failure);
  /// Whether the chain that `fail_at` named has failed.
  bool has_failed();
  /// Makes the next chain that carries bytes, and so its queue pair, wait for `resume`. It lets `skipped` pass first.
  void stall_next(std::uint64_t skipped = 0);
  /// Whether the chain that `stall_next` named has been posted.
  bool has_stalled();
  void resume();
  /// Each delayed write arrives if the queue pairs that it was sent to still exist.
  void deliver_delayed_writes();
  void set_link_down(std::size_t nic, bool down);
  void bring_up_late_nics();
  /// Loses every chain that has a longer Sge, as a switch with too small an MTU would.
  void lose_all_above(std::uint64_t nbytes);
  /// Makes the NIC carry one chain at a time, each of which takes this long.
  void slow_down(std::size_t nic, Duration each);
  /// How many chains with bytes have been carried.
  std::uint64_t carried();
  /// It leaves out the rings that carry calls, which come and go in the background.
  std::size_t registrations();
  /// What one endpoint's NICs hold now. Endpoints count from 0, in the order in which they were made.
  struct Usage {
    std::size_t queue_pairs = 0;
    std::size_t descriptors = 0;
    Duration longest_retry_timeout{};
  };
  Usage usage_of(std::size_t endpoint);
  /// How many NICs of all endpoints have registered that byte.
  std::size_t registrations_of(std::uint64_t address);
  /// The registrations through which a peer can reach that byte.
  std::vector<MemoryRequest> keys_to(std::uint64_t address);
  /// The names of the threads that have registered memory, or made or destroyed queue pairs.
  std::set<std::string> blocking_callers();

 private:
  class FakeChannel;
  class FakeNic;
  class FakeQueuePairs;
  class FakeRegion;
  struct Chain;
  struct DelayedWrite {
    std::uint64_t end;
    std::uint64_t address;
    std::string bytes;
  };

  std::unique_ptr<Backend> make_backend(const char* name, const BackendContext& context);
  void run();
  bool needs_flush(const MemoryRequest& request) const;
  void record_blocking_call();
  bool carries_calls(const Chain& chain) const;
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
  std::map<Incarnation, std::size_t> endpoints_;
  std::map<std::size_t, std::size_t> descriptors_;  ///< By endpoint.
  std::deque<os::Fd> port_events_;
  std::atomic<bool> late_nics_are_up_ = false;
  std::uint64_t posted_ = 0;
  std::uint64_t carried_ = 0;
  std::uint64_t failing_position_ = -1ULL;
  std::uint64_t stalled_position_ = -1ULL;
  std::uint64_t max_sge_bytes_ = -1ULL;
  Failure failure_ = Failure::lost;
  bool has_failed_ = false;
  bool aims_at_calls_ = false;
  std::vector<DelayedWrite> delayed_writes_;
  /// The bytes of reads that have completed, and that wait for a flush. `end` is the number of the NIC.
  std::vector<DelayedWrite> unflushed_reads_;
  std::array<bool, kMaxNics> link_down_{};
  std::array<Duration, kMaxNics> time_per_chain_{};
  std::array<Instant, kMaxNics> busy_until_{};
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace crossdock::testing
