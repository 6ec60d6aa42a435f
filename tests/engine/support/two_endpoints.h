#pragma once

// The set-up that the tests of rails share.

#include <gtest/gtest.h>

#include <numeric>

#include "engine/os/text.h"
#include "tests/engine/support/faulty_fabric.h"

namespace crossdock::testing {

using Words = std::vector<std::uint64_t>;

template <class Condition>
bool eventually(const Condition& condition) {
  for (const Instant deadline = Clock::now() + 20s; Clock::now() < deadline; std::this_thread::sleep_for(1ms)) {
    if (condition()) return true;
  }
  return false;
}

inline Memory memory_of(Words& words) { return {.data = words.data(), .nbytes = 8 * words.size()}; }

struct Shape {
  std::uint64_t block_bytes = 4096;
  std::uint64_t blocks = 256;
};

/// A holder and an owner on a faulty fabric. They move blocks in a shuffled order, and count the transfers with a
/// signal.
class TwoEndpoints {
 public:
  explicit TwoEndpoints(FaultyFabric::Options fabric_options = {}, Shape shape = {},
                        const std::vector<std::string>& transports = {FaultyFabric::kTransport},
                        std::optional<Duration> timeout = {})
      : fabric(std::move(fabric_options)),
        ours(shape.blocks * shape.block_bytes / 8),
        theirs(ours.size()),
        owner({.name = "owner", .listen = "127.0.0.1", .transports = transports, .timeout = timeout}),
        holder({.name = "holder", .listen = "127.0.0.1", .transports = transports, .timeout = timeout}),
        local(holder.register_memory(memory_of(ours))),
        owned(owner.register_memory(memory_of(theirs))),
        ticket(owner.export_span(owned)),
        remote(holder.open(ticket)),
        signal_(holder.open(owner.export_span(owner.borrow(memory_of(counter_))))),
        ids_(shape.blocks),
        shape_{shape.block_bytes} {
    std::iota(ids_.begin(), ids_.end(), 0);
    std::ranges::shuffle(ids_, std::mt19937(shape.blocks));
  }

  /// Moves fresh contents, with a signal and a notification.
  Transfer post(Action action) {
    Words& source = action == Action::write ? ours : theirs;
    // Iterators are slow without optimisation.
    std::iota(source.data(), source.data() + source.size(), ++rounds_ << 32);
    const TransferOptions options{.notify = fmt::to_string(rounds_), .signal = signal_};
    const Span here = local.blocks(ids_, shape_);
    const RemoteSpan there = remote.blocks(ids_, shape_);
    return action == Action::write ? holder.write(here, there, options) : holder.read(there, here, options);
  }

  /// Checks that the bytes arrive before the notification, and that the notification and the signal each come once.
  void expect_success(const Transfer& transfer) {
    const std::vector<Notification> notifications = owner.notifications(20s);
    EXPECT_TRUE(ours == theirs);
    transfer.wait();
    ASSERT_EQ(notifications.size(), 1);
    EXPECT_EQ(notifications[0].payload, fmt::to_string(rounds_));
    EXPECT_EQ(counter_[0], rounds_);
    EXPECT_TRUE(owner.notifications().empty());
  }

  Transfer move(Action action = Action::write) {
    Transfer transfer = post(action);
    expect_success(transfer);
    return transfer;
  }

  std::uint64_t written_by(const char* nic) const { return holder.stats().rdma_ports.at(nic).bytes_written; }
  bool explain_has(std::string_view words) const { return peer_of(remote).explain().find(words) != std::string::npos; }
  bool both_rails_come_up() {
    return eventually([this] { return move().done() && explain_has("up from nic0") && explain_has("up from nic1"); });
  }

  FaultyFabric fabric;
  Words ours;
  Words theirs;

 private:
  Words counter_ = Words(1);

 public:
  Endpoint owner;
  Endpoint holder;
  Region local;
  Region owned;
  std::string ticket;
  Remote remote;

 private:
  Remote signal_;
  std::vector<std::int64_t> ids_;
  BlockShape shape_;
  std::uint64_t rounds_ = 0;
};

}  // namespace crossdock::testing
