// Tests the pacer under incast, in simulated time: senders that always have data share one receiver's port.

#include "engine/rdma/pacer.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <vector>

namespace crossdock {
namespace {

constexpr std::uint64_t kLineRate = 12'500'000'000;

Duration time_for(std::uint64_t bytes) { return Duration(bytes * 1'000'000'000 / kLineRate); }

class Incast {
 public:
  struct Outcome {
    double utilization = 0;  ///< The fraction of the time for which the port was busy.
    double least_share = 0;  ///< The smallest sender's bytes, as a fraction of an equal share.
    Duration longest_wait{};
  };

  /// Each sender starts as a rail does, with an empty write. A sender that isn't paced keeps its first window.
  void add_senders(std::size_t count, bool paced = true) {
    for (; count > 0; --count) {
      acknowledgements_.emplace(std::max(port_free_, now_) + round_trip, std::tuple(senders_.size(), 0, now_));
      senders_.push_back({.paced = paced});
    }
  }
  void keep_only_one() { active_ = 1; }

  Outcome run_for(Duration time) {
    longest_wait_ = {};
    for (Sender& sender : senders_) sender.delivered = 0;
    for (const Instant end = now_ + time; acknowledgements_.begin()->first < end;) {
      const auto node = acknowledgements_.extract(acknowledgements_.begin());
      const auto [index, bytes, posted] = node.mapped();
      now_ = node.key();
      Sender& sender = senders_[index];
      if (sender.paced) sender.pacer.on_completion(bytes, posted, now_, true);
      sender.inflight -= bytes;
      sender.delivered += bytes;
      if (index < active_) fill_window(index);
    }
    std::uint64_t total = 0;
    for (const Sender& sender : senders_) total += sender.delivered;
    const std::uint64_t least = std::ranges::min(senders_, {}, &Sender::delivered).delivered;
    return {std::chrono::duration<double>(time_for(total)) / time,
            static_cast<double>(least * senders_.size()) / static_cast<double>(total), longest_wait_};
  }

  Duration round_trip = 10us;

 private:
  struct Sender {
    Pacer pacer{kLineRate};
    bool paced = true;
    std::uint64_t inflight = 0;
    std::uint64_t delivered = 0;
  };

  void fill_window(std::size_t index) {
    for (Sender& sender = senders_[index]; sender.inflight < sender.pacer.window();) {
      const std::uint64_t bytes = sender.pacer.slice_bytes();
      sender.inflight += bytes;
      longest_wait_ = std::max<Duration>(longest_wait_, port_free_ - now_);
      port_free_ = std::max(port_free_, now_) + time_for(bytes);
      acknowledgements_.emplace(port_free_ + round_trip, std::tuple(index, bytes, now_));
    }
  }

  Instant now_ = Instant() + 1h;
  Instant port_free_;
  Duration longest_wait_{};
  std::vector<Sender> senders_;
  std::size_t active_ = -1ULL;
  std::multimap<Instant, std::tuple<std::size_t, std::uint64_t, Instant>> acknowledgements_;
};

Incast::Outcome settle(Incast& incast) {
  incast.run_for(200ms);
  return incast.run_for(200ms);
}

TEST(Pacer, OneSenderFillsAShortOrALongPath) {
  for (const Duration round_trip : {5us, 100us, 1000us}) {
    Incast incast;
    incast.round_trip = round_trip;
    incast.add_senders(1);
    EXPECT_GT(settle(incast).utilization, 0.95) << round_trip.count();
  }
}

TEST(Pacer, ManySendersKeepThePortFullAndItsQueueShortAndShareIt) {
  for (const std::size_t senders : {4U, 16U, 64U}) {
    SCOPED_TRACE(senders);
    Incast paced;
    paced.add_senders(senders);
    const Incast::Outcome outcome = settle(paced);
    EXPECT_GT(outcome.utilization, 0.95);
    EXPECT_GT(outcome.least_share, 0.9);
    EXPECT_LT(outcome.longest_wait, 1ms);
  }
  Incast unpaced;
  unpaced.add_senders(64, false);
  EXPECT_GT(settle(unpaced).longest_wait, 2ms);
}

// Late senders get more than their share until the port has once been idle.
TEST(Pacer, LatecomersStarveNobodyAndTheLastSenderLeftGetsItAll) {
  Incast incast;
  incast.add_senders(8);
  settle(incast);
  incast.add_senders(8);
  const Incast::Outcome crowded = settle(incast);
  EXPECT_GT(crowded.least_share, 0.1);
  EXPECT_LT(crowded.longest_wait, 1ms);
  incast.keep_only_one();
  incast.run_for(5ms);
  EXPECT_GT(incast.run_for(20ms).utilization, 0.95);
}

TEST(Pacer, TheWindowGrowsOnlyWhileItIsTheLimit) {
  Pacer pacer(kLineRate);
  const std::uint64_t first = pacer.window();
  for (Instant now = Instant() + 1h; now < Instant() + 1h + 1s; now += 1ms)
    pacer.on_completion(4096, now - 5us, now, false);
  EXPECT_EQ(pacer.window(), first);
}

}  // namespace
}  // namespace crossdock
