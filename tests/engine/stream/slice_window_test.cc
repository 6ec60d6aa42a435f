// Tests the windows in simulated time: each connection has a path of its own, and all take slices from one transfer.

#include "engine/stream/slice_window.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <vector>

namespace crossdock {
namespace {

class WindowedTransfer {
 public:
  struct Path {
    double rate;
    SliceWindow window;
    Instant free;
  };

  explicit WindowedTransfer(std::initializer_list<double> rates) {
    for (const double rate : rates) paths.push_back({rate});
  }

  /// Returns the fraction of the paths' capacity that was used. The last slices stay in flight unless `to_the_end`.
  double move(std::uint64_t bytes, bool to_the_end = true) {
    const Instant start = now_;
    std::uint64_t delivered = 0;
    while (bytes > 0 || (to_the_end && !replies_.empty())) {
      for (Path& path : paths) fill_window(path, bytes);
      const auto node = replies_.extract(replies_.begin());
      const auto [path, mark] = node.mapped();
      now_ = node.key();
      target_.on_reply(mark.sent, now_);
      path->window.on_reply(mark, now_, target_.get());
      delivered += mark.bytes;
    }
    double capacity = 0;
    for (const Path& path : paths) capacity += path.rate * std::chrono::duration<double>(now_ - start).count();
    return static_cast<double>(delivered) / capacity;
  }

  std::vector<Path> paths;
  Duration round_trip = 100us;

 private:
  void fill_window(Path& path, std::uint64_t& left) {
    while (left > 0 && path.window.has_room()) {
      const std::uint64_t bytes = std::min(left, path.window.slice_bytes());
      left -= bytes;
      path.free = std::max(path.free, now_) + Duration(std::llround(1e9 * static_cast<double>(bytes) / path.rate));
      replies_.emplace(path.free + round_trip, std::pair(&path, path.window.on_sent(bytes, now_)));
    }
  }

  Instant now_;
  DelayTarget target_;
  std::multimap<Instant, std::pair<Path*, SliceWindow::Mark>> replies_;
};

TEST(SliceWindow, ASlowPathDoesNotHoldUpTheEnd) {
  WindowedTransfer transfer{100e6, 100e6, 10e6, 1e6};
  EXPECT_GT(transfer.move(200 << 20), 0.95);
  EXPECT_GT(transfer.paths[0].window.bytes(), 5 * transfer.paths[2].window.bytes());
  EXPECT_EQ(transfer.paths[3].window.bytes(), SliceWindow::kMinBytes);
}

TEST(SliceWindow, APathThatSlowsDownHoldsFewerBytesUntilItRecovers) {
  WindowedTransfer transfer{100e6, 100e6};
  transfer.move(100 << 20, false);
  const std::uint64_t before = transfer.paths[1].window.bytes();
  transfer.paths[1].rate = 10e6;
  EXPECT_GT(transfer.move(100 << 20), 0.95);
  EXPECT_LT(transfer.paths[1].window.bytes(), before / 5);
  transfer.paths[1].rate = 100e6;
  EXPECT_GT(transfer.move(200 << 20), 0.9);
}

TEST(SliceWindow, AFastPathGetsLongSlicesWithinMilliseconds) {
  WindowedTransfer transfer{2e9};
  EXPECT_GT(transfer.move(32 << 20), 0.95);
  EXPECT_GE(transfer.paths[0].window.slice_bytes(), 2U << 20);
}

TEST(SliceWindow, ARouteThatGetsMuchLongerIsFilledAgain) {
  WindowedTransfer transfer{100e6};
  transfer.move(20 << 20, false);
  transfer.round_trip = 100ms;
  transfer.move(100 << 20, false);
  EXPECT_GT(transfer.move(200 << 20, false), 0.95);
}

TEST(SliceWindow, ShortTransfersDoNotInflateTheWindow) {
  WindowedTransfer transfer{2e9};
  for (int count = 0; count < 1000; ++count) transfer.move(128 << 10);
  EXPECT_LE(transfer.paths[0].window.bytes(), 1U << 20);
}

}  // namespace
}  // namespace crossdock
