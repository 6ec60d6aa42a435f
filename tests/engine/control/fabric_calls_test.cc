// Tests atomics, signals and notifications that go over NICs which misbehave.

#include <gtest/gtest.h>

#include <cstring>

#include "crossdock/limits.h"
#include "engine/os/system.h"
#include "tests/engine/support/two_endpoints.h"

namespace crossdock::testing {
namespace {

class CallsOverNics : public TwoEndpoints {
 public:
  explicit CallsOverNics(FaultyFabric::Options options = {}) : TwoEndpoints(std::move(options), {8, 8}) {
    fabric.aim_at_calls();
    EXPECT_TRUE(calls_take_the_nic());
  }

  RemoteSpan word() const { return remote.slice(0, 8); }
  bool calls_take_the_nic() {
    return eventually([this] {
      const Transfer transfer = holder.fetch_add(word(), 0);
      transfer.wait();
      return transfer.transport() == FaultyFabric::kTransport && transfer.path() == "control";
    });
  }

  /// Posts atomics and notifications in turn, and checks that each takes effect once, and in order.
  void expect_each_once(std::uint64_t count) {
    const std::uint64_t first = holder.fetch_add(word(), 0).wait().value();
    std::vector<Transfer> adds;
    std::vector<Transfer> notes;
    for (std::uint64_t index = 0; index < count; ++index) {
      adds.push_back(holder.fetch_add(word(), 1));
      notes.push_back(holder.notify(peer_of(remote), fmt::to_string(index)));
    }
    for (std::uint64_t index = 0; index < count; ++index) EXPECT_EQ(adds[index].wait(), first + index);
    for (const Transfer& note : notes) note.wait();
    const std::vector<Notification> arrived = owner.notifications();
    ASSERT_EQ(arrived.size(), count);
    for (std::uint64_t index = 0; index < count; ++index) EXPECT_EQ(arrived[index].payload, fmt::to_string(index));
    EXPECT_EQ(holder.fetch_add(word(), 0).wait(), first + count);
  }
};

TEST(FabricCalls, AFailureOfAnyCallOrReplyLosesNothingAndRepeatsNothing) {
  using enum FaultyFabric::Failure;
  for (const auto failure : {lost, half_done, unacknowledged, delayed}) {
    for (unsigned position = 0; position < 6; ++position) {
      SCOPED_TRACE(position);
      CallsOverNics setup({.seed = position});
      setup.fabric.fail_at(position, failure);
      while (!setup.fabric.has_failed()) ASSERT_NO_FATAL_FAILURE(setup.expect_each_once(4));
      setup.fabric.deliver_delayed_writes();
      setup.expect_each_once(4);
    }
  }
}

TEST(FabricCalls, TheyLeaveNicsThatAreDownAndComeBack) {
  CallsOverNics setup;
  for (const std::size_t nic : {0U, 1U}) setup.fabric.set_link_down(nic, true);
  setup.expect_each_once(100);
  EXPECT_TRUE(setup.explain_has("notifications have left the NIC"));
  setup.fabric.set_link_down(1, false);
  EXPECT_TRUE(setup.calls_take_the_nic());
  setup.expect_each_once(2000);
}

TEST(FabricCalls, ACallThatTheNicHoldsUpGoesByTcpAndIsAppliedOnce) {
  CallsOverNics setup;
  setup.fabric.stall_next();
  const Transfer add = setup.holder.fetch_add(setup.word(), 1);
  EXPECT_EQ(add.wait(), 0);
  EXPECT_EQ(add.transport(), "tcp");
  setup.fabric.resume();
  EXPECT_EQ(setup.holder.fetch_add(setup.word(), 0).wait(), 1);
}

TEST(FabricCalls, AnOwnerThatClosesOnSeeingANotificationDoesNotFailIt) {
  CallsOverNics setup;
  setup.fabric.stall_next(1);  // The call is the next chain, and its reply the one after.
  const Transfer note = setup.holder.notify(peer_of(setup.remote), "last");
  ASSERT_EQ(setup.owner.notifications(20s).size(), 1);
  setup.owner.close();
  EXPECT_NO_THROW(note.wait());
}

TEST(FabricCalls, TheLongestNotificationCrossesTheNicSealedAndTheOwnerRepliesThatWay) {
  const std::string payload(limits::kNotificationBytes, 'P');
  std::atomic<bool> shown = false;
  CallsOverNics setup({.copy = [&](std::uint64_t to, std::uint64_t from, std::size_t length) {
    if (std::string_view(os::pointer(from), length).find("PPPPPPPPPPPP") != std::string_view::npos) shown = true;
    std::memcpy(os::pointer(to), os::pointer(from), length);
  }});
  const Transfer sent = setup.holder.notify(peer_of(setup.remote), payload);
  const Notification arrived = setup.owner.notifications(20s).at(0);
  const Transfer answer = setup.owner.notify(arrived.peer, payload);
  EXPECT_TRUE(arrived.payload == payload && setup.holder.notifications(20s).at(0).payload == payload);
  for (const Transfer& transfer : {sent, answer}) {
    transfer.wait();
    EXPECT_EQ(transfer.transport(), FaultyFabric::kTransport);
  }
  EXPECT_FALSE(shown);
}

}  // namespace
}  // namespace crossdock::testing
