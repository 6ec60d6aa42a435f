// Tests the order in which links send slices. Delays are measured in bytes sent, so no clock is involved.

#include "engine/transport/fair_queue.h"

#include <gtest/gtest.h>

#include <optional>

namespace crossdock::testing {
namespace {

constexpr std::uint64_t kMiB = 1 << 20;

/// A link that sends slices of 2 MiB at most.
class Sender {
 public:
  int post(std::uint64_t nbytes) {
    queue_.push_back(nbytes, {posted_, nbytes});
    return posted_++;
  }

  /// Returns the transfer that this slice ended, if any.
  std::optional<int> send() {
    Job& job = queue_.front();
    const std::uint64_t length = std::min(job.left, 2 * kMiB);
    moved += length;
    job.left -= length;
    const std::optional<int> ended = job.left == 0 ? std::optional(job.id) : std::nullopt;
    queue_.charge_front(length, ended.has_value());
    return ended;
  }

  /// Sends until the transfer ends, and returns how many bytes moved meanwhile.
  std::uint64_t finish(int id) {
    const std::uint64_t before = moved;
    while (send() != id) continue;
    return moved - before;
  }

  std::uint64_t moved = 0;

 private:
  struct Job {
    int id;
    std::uint64_t left;
  };

  FairQueue<Job> queue_;
  int posted_ = 0;
};

TEST(FairQueue, AnyShorterTransferOvertakesLongerOnes) {
  for (const std::uint64_t nbytes : {std::uint64_t{1}, kMiB / 8, 3 * kMiB, 70 * kMiB, 100 * kMiB - 1}) {
    Sender sender;
    for (int count = 0; count < 40; ++count) sender.post(100 * kMiB);
    sender.finish(0);
    EXPECT_LE(sender.finish(sender.post(nbytes)), 2 * nbytes + 4 * kMiB);
  }
}

TEST(FairQueue, AHundredThousandEqualTransfersEndInOrder) {
  Sender sender;
  for (int count = 0; count < 100'000; ++count) sender.post(3 * kMiB);
  for (int id = 0; id < 100'000; ++id) ASSERT_EQ(sender.finish(id), 3 * kMiB);
}

TEST(FairQueue, AnEndlessStreamOfShorterTransfersStarvesNone) {
  for (const std::uint64_t nbytes : {kMiB / 8, 70 * kMiB}) {
    Sender sender;
    sender.post(100'000 * kMiB);
    const int middle = sender.post(100 * kMiB);
    for (int count = 0; count < 16; ++count) sender.post(nbytes);
    for (std::optional<int> ended; ended != middle; ended = sender.send()) {
      if (ended) sender.post(nbytes);
      ASSERT_LT(sender.moved, 420 * kMiB);
    }
  }
}

TEST(FairQueue, WhatIsPutBackGoesBeforeItsEquals) {
  FairQueue<int> queue;
  for (const int id : {2, 3, 4}) queue.push_back(kMiB, id);
  for (const int id : {1, 0}) queue.push_front(kMiB, id);
  queue.erase_if([](int id) { return id == 3; });
  for (const int id : {0, 1, 2, 4}) {
    EXPECT_EQ(queue.front(), id);
    queue.charge_front(kMiB, true);
  }
  EXPECT_TRUE(queue.empty());
}

}  // namespace
}  // namespace crossdock::testing
