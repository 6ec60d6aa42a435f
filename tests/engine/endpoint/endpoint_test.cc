// The C++ API, used with no Python: transfers, notifications, mapping and closing.

#include "crossdock/endpoint.h"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <thread>

#include "crossdock/limits.h"
#include "engine/memory/control_page.h"

namespace crossdock {
namespace {

class Pair : public ::testing::TestWithParam<const char*> {
 protected:
  static EndpointOptions options(const char* name) {
    return {.name = name, .listen = "127.0.0.1", .transports = {{GetParam()}}};
  }

  template <class Item>
  static Memory memory_of(std::vector<Item>& items) {
    return {.data = items.data(), .nbytes = items.size() * sizeof(Item)};
  }

  Endpoint holder{options("holder")};
  Endpoint owner{options("owner")};
};

TEST_P(Pair, WritesBlocksThenSignalsThenNotifies) {
  std::vector<std::uint64_t> ours = {10, 11, 12};
  std::vector<std::uint64_t> theirs(5);
  const Region region = owner.register_memory(memory_of(theirs));
  const Remote remote = holder.open(owner.export_span(region));
  const std::array<std::int64_t, 3> ids = {3, 1, 2};

  const Transfer transfer = holder.write(holder.borrow(memory_of(ours)), remote.blocks(ids, {.size = 8}),
                                         {.notify = "sent", .signal = remote.slice(0, 8)});
  const std::vector<Notification> notifications = owner.notifications(20s);
  ASSERT_EQ(notifications.size(), 1);
  EXPECT_EQ(notifications[0].peer.name(), "holder");
  EXPECT_EQ(owner.wait_signal(region.slice(0, 8), 1, 0s), 1);
  EXPECT_EQ(theirs, (std::vector<std::uint64_t>{1, 11, 12, 10, 0}));
  transfer.wait();
  EXPECT_EQ(transfer.transport(), GetParam());
}

TEST_P(Pair, PersistentNotificationsWaitForRoomAndKeepTheirOrder) {
  const Peer peer = peer_of(holder.open(owner.export_named({})));
  constexpr std::size_t kCapacity = limits::kQueuedNotificationBytes / limits::kNotificationBytes;
  std::vector<Transfer> sent;
  for (std::size_t index = 0; index < kCapacity + 4; ++index) {
    const std::size_t nbytes = index <= kCapacity ? limits::kNotificationBytes : 1;
    sent.push_back(holder.notify_until_delivered(peer, std::string(nbytes, static_cast<char>(index))));
  }
  sent[kCapacity - 1].wait();
  EXPECT_FALSE(wait_for(std::span(sent).subspan(kCapacity), 50ms, true));
  for (std::size_t index = 0; index < sent.size();) {
    const std::vector<Notification> notifications = owner.notifications(20s);
    ASSERT_FALSE(notifications.empty());
    for (const Notification& notification : notifications)
      EXPECT_EQ(notification.payload.front(), static_cast<char>(index++));
  }
  sent.back().wait();
}

TEST_P(Pair, ThreadsRaceToPostCancelAndRevokeAndNothingArrivesLate) {
  static constexpr std::size_t kBytes = 3 << 20;
  const auto race = [this](unsigned first_delay) {
    std::vector<char> ours(kBytes);
    std::vector<char> theirs(kBytes);
    const std::vector<char> untouched(kBytes, 3);
    // memset and memcmp are used, because the sanitized builds would check a loop of ours one byte at a time.
    for (unsigned round = 0; round < 40; ++round) {
      std::memset(ours.data(), 1, kBytes);
      const Region region = owner.register_memory(memory_of(theirs));
      const Remote remote = holder.open(owner.export_span(region));
      const Span local = holder.borrow(memory_of(ours));
      const Transfer transfer = holder.write(local, remote);
      std::this_thread::sleep_for(50us * (first_delay + round));
      if (round % 2 == 0) {
        transfer.cancel();
        std::memset(ours.data(), 2, kBytes);
      }
      region.close();
      EXPECT_EQ(std::memchr(theirs.data(), 2, kBytes), nullptr);
      std::memset(theirs.data(), 3, kBytes);
      ASSERT_TRUE(transfer.wait_for(20s));
      EXPECT_EQ(std::memcmp(theirs.data(), untouched.data(), kBytes), 0);
    }
  };
  const std::array<std::jthread, 3> threads = {std::jthread(race, 0), std::jthread(race, 3), std::jthread(race, 9)};
}

TEST_P(Pair, ClosingReleasesEveryKeeperThoughHandlesRemain) {
  auto bytes = std::make_shared<std::array<char, 8>>();
  const Region region = owner.register_memory({.data = bytes->data(), .nbytes = 8, .keeper = bytes});
  const Remote remote = holder.open(owner.export_span(region));
  const Transfer transfer = holder.fetch_add(remote, 1);
  EXPECT_EQ(transfer.wait(), 0);
  owner.close();
  EXPECT_EQ(bytes.use_count(), 1);
}

TEST_P(Pair, MappedMemoryIsLentAsAPointerAndARevokeWaitsForItsReturn) {
  const Region region = owner.allocate(4096);
  const std::string ticket = owner.export_span(region.slice(100, 200));
  std::optional<Loan> loan = holder.map(holder.open(ticket), {});
  ASSERT_EQ(loan.has_value(), GetParam() == std::string_view("shm"));
  if (!loan) return;
  *static_cast<char*>(loan->data()) = 7;
  EXPECT_EQ(static_cast<char*>(region.memory().data)[100], 7);
  EXPECT_THROW(holder.map(holder.open(owner.export_span(region, Access::read)), {}), Error);

  const Transfer revoked = owner.revoke(ticket);
  EXPECT_FALSE(revoked.wait_for(20ms));
  loan.reset();
  revoked.wait();
  EXPECT_THROW(holder.map(holder.open(ticket), {}), Error);
}

TEST(Closing, WaitsForAFenceOnlyAsLongAsItIsTold) {
  Endpoint owner({.listen = "127.0.0.1", .timeout = 1000h});
  Endpoint holder({.listen = "127.0.0.1"});
  std::optional<Loan> loan = holder.map(holder.open(owner.export_span(owner.allocate(4096))), {});
  ASSERT_TRUE(loan);
  EXPECT_THROW(owner.close(1ms), Error);

  const std::jthread long_close([&] { owner.close(); });
  for (int attempt = 0; attempt < 20; ++attempt) EXPECT_THROW(owner.close(1ms), Error);
  loan.reset();
}

INSTANTIATE_TEST_SUITE_P(Transports, Pair, ::testing::Values("shm", "tcp"));

TEST(Tickets, AreLimitedAndAnIdNeverComesBack) {
  ControlPage page;
  const TicketId first = page.issue();
  for (std::size_t count = 1; count < limits::kTickets; ++count) page.issue();
  EXPECT_THROW(page.issue(), Error);
  page.invalidate(first);
  page.release_slot(first);
  EXPECT_NE(page.issue(), first);
}

}  // namespace
}  // namespace crossdock
