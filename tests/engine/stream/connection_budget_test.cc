// Tests the budget with a simulated descriptor limit, and connections that close only when the test lets them.

#include "engine/stream/connection_budget.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <list>

namespace crossdock {
namespace {

class Budget : public ::testing::Test {
 protected:
  struct Admitted final : ConnectionBudget::Member {
    void ask_to_close() override { asked = true; }
    Instant last_progress() const override { return used; }

    std::size_t peer = 0;
    bool asked = false;
    Instant used;
    ConnectionBudget::Lease lease;
  };

  bool connect(std::size_t peer, bool extra) {
    Admitted& connection = open_.emplace_back();
    connection.peer = peer;
    connection.used = now_ += 1s;
    connection.lease = budget_->admit(connection, &peers_.at(peer), extra);
    if (connection.lease) return true;
    open_.pop_back();
    return false;
  }
  void connect_all_it_can(std::size_t peer) {
    ASSERT_TRUE(connect(peer, false));
    for (int count = 0; count < 100 && connect(peer, true); ++count) continue;
  }
  std::size_t close_those_asked() {
    return open_.remove_if([](const Admitted& connection) { return connection.asked; });
  }
  std::ptrdiff_t held_by(std::size_t peer) const { return std::ranges::count(open_, peer, &Admitted::peer); }

  DescriptorUse descriptors_{.limit = 48, .in_use = 10};
  std::shared_ptr<ConnectionBudget> budget_ = std::make_shared<ConnectionBudget>([this] { return descriptors_; });
  std::array<char, 64> peers_{};
  std::list<Admitted> open_;
  Instant now_;
};

TEST_F(Budget, HalfOfTheLimitIsSharedEvenly) {
  for (std::size_t peer = 0; peer < 4; ++peer) {
    connect_all_it_can(peer);
    close_those_asked();
    for (std::size_t other = 0; other <= peer; ++other) EXPECT_EQ(held_by(other), 24 / (peer + 1));
  }
}

TEST_F(Budget, AClosedConnectionMakesRoom) {
  connect_all_it_can(0);
  open_.pop_back();
  EXPECT_TRUE(connect(0, true));
  EXPECT_FALSE(connect(0, true));
  EXPECT_EQ(close_those_asked(), 0U);
}

TEST_F(Budget, EveryPeerGetsItsFirstConnectionAndExtrasCloseBeforeTheLeastRecentlyUsed) {
  connect_all_it_can(0);
  for (std::size_t peer = 1; peer < 24; ++peer) EXPECT_TRUE(connect(peer, false));
  close_those_asked();
  for (std::size_t peer = 0; peer < 24; ++peer) EXPECT_EQ(held_by(peer), 1);
  EXPECT_FALSE(connect(5, true));

  open_.front().used = now_ + 1h;
  EXPECT_TRUE(connect(24, false));
  EXPECT_EQ(close_those_asked(), 1U);
  EXPECT_EQ(held_by(0), 1);
  EXPECT_EQ(held_by(1), 0);
}

TEST_F(Budget, TheLastQuarterOfTheDescriptorsIsLeftToTheProcess) {
  ASSERT_TRUE(connect(0, false));
  for (int count = 0; count < 4; ++count) ASSERT_TRUE(connect(0, true));
  descriptors_.in_use = 36;
  EXPECT_FALSE(connect(0, true));
  EXPECT_TRUE(connect(1, false));
  EXPECT_EQ(close_those_asked(), 2U);
}

TEST(DescriptorUse, CountsADescriptorThatIsOpened) {
  const DescriptorUse before = DescriptorUse::now();
  const int opened = open("/dev/null", O_RDONLY | O_CLOEXEC);
  EXPECT_GT(DescriptorUse::now().in_use, before.in_use);
  close(opened);
  EXPECT_EQ(before.limit, sysconf(_SC_OPEN_MAX));
}

}  // namespace
}  // namespace crossdock
