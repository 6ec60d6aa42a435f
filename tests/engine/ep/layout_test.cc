// The sizes of a group's buffers, how its calls are cut into chunks, and the order of their iterations.

#include <gtest/gtest.h>

#include "engine/ep/affinity.h"
#include "engine/ep/prepare.h"
#include "engine/ep/schedule.h"

namespace crossdock::ep {
namespace {

constexpr std::int64_t kGiB = std::int64_t{1} << 30;

GroupOptions deep_seek(std::int64_t max_tokens) {
  return {.num_experts = 256, .hidden = 7168, .top_k = 8, .max_tokens = max_tokens, .place = {MemoryKind::cuda}};
}

BufferLayout layout_of(const GroupOptions& options, int ranks, int ranks_per_node, bool host_relay) {
  std::vector<int> nodes(static_cast<std::size_t>(ranks));
  for (int rank = 0; int& node : nodes) node = rank++ / ranks_per_node;
  return {options, Topology(nodes, nodes), host_relay, std::chrono::seconds(1)};
}

template <class CallType>
CallType call_of(const BufferLayout& layout, int max_tokens, int tokens) {
  CallType call;
  call.width = 7168;
  call.tokens = tokens;
  if constexpr (CallType::kIsCombine) {
    prepare(call, layout, {256, 8, max_tokens});
  } else {
    prepare(call, layout, {256, 8, max_tokens}, false);
  }
  return call;
}

TEST(ExpertLayout, APrefillOnSixtyFourRanksNeedsBoundedBuffers) {
  for (const bool host_relay : {false, true}) {
    GroupOptions options = deep_seek(4096);
    const BufferLayout layout = layout_of(options, 64, 8, host_relay);
    for (int rank = 0; rank < 64; ++rank) EXPECT_LE(layout.buffer_bytes(rank), 2 * kGiB);
    EXPECT_EQ(layout.pool_bytes(), 0);
    options.buffer_bytes = 960 << 20;
    EXPECT_LE(layout_of(options, 64, 8, host_relay).buffer_bytes(0), kGiB);
  }
  EXPECT_LE(layout_of(deep_seek(4096), 64, 64, false).buffer_bytes(0), 2 * kGiB);
}

TEST(ExpertLayout, APrefillOnOneNodeOfEightRanksIsNotStreamed) {
  const BufferLayout layout = layout_of(deep_seek(4096), 8, 8, false);
  EXPECT_FALSE(Schedule(call_of<CombineCall>(layout, 4096, 4096)).holds_input());
}

// A graph that was captured before a group grew is replayed beside the eager calls of other ranks.
TEST(ExpertLayout, ACallIsCutInTheSameWayAfterItsGroupHasGrown) {
  for (const int tokens : {1, 128, 200, 1000}) {
    const Shape before = call_of<DispatchCall>(layout_of(deep_seek(tokens), 64, 8, true), tokens, 1).shape;
    const Shape after = call_of<DispatchCall>(layout_of(deep_seek(8192), 64, 8, true), tokens, 1).shape;
    EXPECT_EQ(before.chunk_tokens, after.chunk_tokens);
    EXPECT_EQ(before.window_chunks, after.window_chunks);
    EXPECT_EQ(before.message_layout.rows_at(1, {1, 0, 1}), after.message_layout.rows_at(1, {1, 0, 1}));
  }
}

/// Runs the schedule to its end, and checks each iteration against the rules that make the buffers safe to reuse.
void check_iterations(Schedule schedule, const Shape& shape, bool has_middle, Schedule::Until first_half) {
  int first = 0;
  int middle = 0;
  int last = 0;
  int awaited_middle = 0;
  int awaited_last = 0;
  bool has_ended = false;
  for (const Schedule::Until until : {first_half, Schedule::Until::done}) {
    while (const std::optional<Iteration> iteration = schedule.next(until)) {
      ASSERT_FALSE(std::exchange(has_ended, iteration->ends));
      ASSERT_LT(iteration->middle.index, awaited_middle);
      ASSERT_LT(iteration->last.index, awaited_last);
      middle += iteration->middle ? 1 : 0;
      last += iteration->last ? 1 : 0;
      first = std::max(first, iteration->first.index + 1);
      ASSERT_LE(first, last + shape.window_chunks);
      awaited_middle += iteration->next_middle ? 1 : 0;
      awaited_last += iteration->next_last ? 1 : 0;
      ASSERT_LE(awaited_middle, first);
      ASSERT_LE(awaited_last, has_middle ? middle : first);
      ASSERT_TRUE(until != Schedule::Until::sent || awaited_last == 0);
    }
  }
  EXPECT_TRUE(has_ended);
  EXPECT_GE(last * shape.chunk_tokens, shape.max_tokens);
  EXPECT_TRUE(last <= shape.window_chunks || last % shape.window_chunks == 0);
}

TEST(ExpertSchedule, NoChunkIsSentWithoutItsCreditOrAwaitedBeforeItsOwnIsSent) {
  for (const int tokens : {1, 128, 700, 4096}) {
    for (const int ranks_per_node : {1, 8, 64}) {
      const BufferLayout layout = layout_of(deep_seek(tokens), 64, ranks_per_node, true);
      for (const Schedule::Until first_half : {Schedule::Until::sent, Schedule::Until::arrived}) {
        const auto dispatch = call_of<DispatchCall>(layout, tokens, tokens);
        const auto combine = call_of<CombineCall>(layout, tokens, tokens);
        check_iterations(Schedule(dispatch), dispatch.shape, ranks_per_node == 8, first_half);
        check_iterations(Schedule(combine), combine.shape, ranks_per_node == 8, first_half);
      }
    }
  }
}

TEST(ExpertDivisor, ItsQuotientsAreExact) {
  constexpr int kLargest = 0x7fffffff;
  for (const int by : {1, 2, 3, 7, 8, 31, 1000, 4095, 4096, 1 << 24, (1 << 26) - 1}) {
    for (const int number : {0, 1, by - 1, by, by + 1, kLargest / by * by - 1, kLargest / by * by, kLargest})
      EXPECT_EQ(number / Divisor(by), number / by) << number << " / " << by;
  }
}

TEST(ExpertProxy, ItKeepsToTheAllowedCoresThatAreNearItsDevice) {
  cpu_set_t allowed{};
  for (const std::size_t core : {0U, 33U, 40U}) CPU_SET(core, &allowed);
  const cpu_set_t near = cores_within(allowed, "000000ff,00000000");
  EXPECT_EQ(CPU_COUNT(&near), 1);
  EXPECT_NE(CPU_ISSET(33, &near), 0);
  for (const std::string_view mask : {"", "00000002"}) {
    const cpu_set_t all = cores_within(allowed, mask);
    EXPECT_EQ(CPU_COUNT(&all), 3);
  }
}

}  // namespace
}  // namespace crossdock::ep
