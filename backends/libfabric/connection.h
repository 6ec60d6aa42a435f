#pragma once

// Gives an endpoint that keeps no order the behaviour of connected queue pairs.
//
// Reads and writes go to the provider at once, and complete in any order. A chain counts as done once all operations up
// to its end have completed. Its immediate is then sent as a numbered message, so it can't arrive before the bytes.

#include <deque>
#include <map>
#include <unordered_map>

#include "backends/libfabric/mailbox.h"
#include "backends/libfabric/regions.h"
#include "engine/os/clock.h"

namespace crossdock::libfabric {

/// One thread uses it at a time. After a method has thrown, only the `unbind` methods and `close` may be called.
class Connection {
 public:
  Connection(Device& device, std::shared_ptr<RegionTable> regions, const QueueOptions& options);
  ~Connection();

  RdmEndpoint& endpoint() const { return *endpoint_; }
  const std::string& address() const { return address_; }
  /// `user` must pass its calls on to `unbind`.
  void connect(std::string_view address, std::weak_ptr<RegionUser> user);

  void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> sges,
            std::optional<std::uint32_t> immediate);
  /// Makes all the progress that it can without waiting. Returns whether any operation has completed.
  bool advance();
  bool has_completions() const { return !completions_.empty(); }
  std::size_t take_completions(std::span<Completion> out);
  bool idle() const { return operations_.empty() && mailbox_.idle(); }

  void unbind(MemoryKey handle) { bound_.erase(handle); }
  void unbind_all() { bound_.clear(); }
  /// Afterwards nothing touches memory through the connection. It may block, and follows `unbind_all`.
  void close() noexcept;

 private:
  struct Operation {
    Request request;
    Rma rma;
    /// If set, this takes the place of `rma`, and is sent once all earlier reads and writes have completed.
    std::optional<Message> message;
    /// A read that follows a write of its chain must see that write, so it waits for all before it.
    bool follows_write = false;
  };
  struct ChainEnd {
    std::uint64_t operations;  ///< The chain is done once this many have been retired.
    unsigned queue;
  };
  struct PeerKey {
    std::uint64_t key;
    std::uint64_t origin;
  };

  void add_rma(const WorkRequest& request, std::span<const Sge> sges);
  bool extend_last(const WorkRequest& request, const Sge& sge);
  void keep_peer_awake();
  void issue();
  void settle();
  void retire();
  void read_messages();
  void on_arrival(std::uint64_t number, const Completion& arrival);
  void answer_key_request(MemoryKey handle);
  /// Asks the peer for the key, unless that has been done.
  std::optional<PeerKey> peer_key(MemoryKey handle);

  const bool shared_keys_;
  const std::uint64_t max_joined_bytes_;
  const std::size_t max_arrivals_;
  const std::shared_ptr<RegionTable> regions_;
  std::weak_ptr<RegionUser> user_;
  const std::unique_ptr<RdmEndpoint> endpoint_;
  Mailbox mailbox_;
  std::string address_;
  bool closed_ = false;

  std::deque<Operation> operations_;
  std::size_t issued_ = 0;     ///< The provider has had the reads and writes among this many of `operations_`.
  std::size_t settled_ = 0;    ///< The reads and writes among this many have completed.
  std::uint64_t retired_ = 0;  ///< How many have left `operations_`.
  std::deque<ChainEnd> chains_;
  std::deque<Completion> completions_;

  std::uint64_t arrivals_sent_ = 0;
  std::uint64_t arrivals_received_ = 0;
  std::size_t arrivals_not_taken_ = 0;
  std::map<std::uint64_t, Completion> early_arrivals_;  ///< By their numbers.

  std::unordered_map<MemoryKey, std::unique_ptr<Registration>> bound_;  ///< This side's memory, by handle.
  std::unordered_map<MemoryKey, std::optional<PeerKey>> peer_keys_;     ///< Empty until the answer has come.

  bool peer_polls_ = false;
  Instant last_probe_;
};

}  // namespace crossdock::libfabric
