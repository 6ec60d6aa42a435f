#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/device_api/kernel_fence.h"
#include "engine/device_api/kernel_memory.h"
#include "engine/device_api/put_queue.h"

namespace crossdock::device_api {

/// A peer that has been connected.
struct ProxyPeer {
  std::string label;  ///< How messages name the peer.
  std::string path;
  Channel::TargetId target{};
  protocol::PeerEntry entry{};
  // Only the proxy's thread uses the rest, until it has stopped.
  PutQueue puts;
  std::vector<Loan> loans;
  bool gone = false;
};

/// The thread that posts kernels' commands on a channel. It also polls the channel for the signals that arrive over a
/// NIC, and notices when a peer revokes a ticket or dies. Every call is thread-safe, except as noted.
class Proxy {
 public:
  Proxy(const KernelMemory& memory, Channel& channel, KernelFence& fence, std::size_t queue_depth);
  ~Proxy() { stop(); }
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;

  /// Only one thread at a time may add a peer or stop the proxy.
  void add_peer(std::unique_ptr<ProxyPeer> peer);
  /// Stops the thread, and hands every peer's loans to the fence.
  void stop();

  std::uint32_t peer_count() const { return peer_count_; }
  const ProxyPeer& peer(std::uint32_t index) const { return *peers_[index]; }
  /// Returns why the peer has gone, if it has.
  std::optional<Error> error_of(const ProxyPeer& peer) const;
  /// Has the thread spin as it does after any work, since a kernel is likely to start.
  void expect_commands() { expects_commands_.store(true, std::memory_order_relaxed); }
  /// Returns once the commands that are in the ring have succeeded, or the proxy posts no more.
  void drain();
  /// Returns why a put that a kernel had queued has failed, if one has.
  std::optional<Error> error() const;

 private:
  void run();
  /// Each of these three returns whether it found work.
  bool step();
  bool take_commands();
  bool take_completions();
  bool is_valid(const device::Command& command) const;
  void post_and_publish();
  void look_for_gone_peers();
  void close_peer(std::uint32_t index);
  void fail_for(const ProxyPeer& peer);
  void fail(const Error& error);
  void sleep(Duration longest);

  const KernelMemory& memory_;
  const device::CommandQueue ring_;
  Channel& channel_;
  KernelFence& fence_;
  const std::size_t queue_depth_;
  /// It never grows, so the entries below the count can be read with no lock.
  std::vector<std::unique_ptr<ProxyPeer>> peers_;
  std::atomic<std::uint32_t> peer_count_ = 0;

  std::uint64_t taken_ = 0;
  std::size_t unfinished_ = 0;
  /// The drain that is being served, and how many commands must succeed for it.
  std::uint64_t drain_ = 0;
  std::uint64_t drain_end_ = 0;
  std::atomic<std::uint64_t> drains_asked_ = 0;
  std::atomic<std::uint64_t> drains_done_ = 0;

  mutable std::mutex error_mutex_;
  std::optional<Error> error_;
  std::atomic<bool> halted_ = false;  ///< Set once the channel has failed or closed. Nothing is posted afterwards.
  std::atomic<bool> expects_commands_ = false;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace crossdock::device_api
