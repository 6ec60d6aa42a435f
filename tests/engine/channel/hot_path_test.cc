// Over a NIC, a channel's thread neither allocates nor locks. The linker sends the engine's calls of both through the
// wrappers here: see cmake/tests.cmake.

#include <pthread.h>

#include "benchmarks/instant_nic.h"
#include "tests/engine/support/channel_ends.h"

namespace {

thread_local std::size_t allocations_of_thread = 0;
thread_local std::size_t locks_of_thread = 0;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming): the linker's
// names
extern "C" {
void* __real__Znwm(std::size_t size);
int __real_pthread_mutex_lock(pthread_mutex_t* mutex);

void* __wrap__Znwm(std::size_t size) {
  ++allocations_of_thread;
  return __real__Znwm(size);
}

int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  ++locks_of_thread;
  return __real_pthread_mutex_lock(mutex);
}
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)

namespace crossdock::testing {
namespace {

/// Returns how many allocations and locks this thread needs for many writes of all kinds, from the very first on.
std::pair<std::size_t, std::size_t> cost_of_writes(const char* transport) {
  constexpr std::size_t kWrites = 600;
  BothSides sides({transport});
  const std::vector<Channel::Block> blocks = scattered_blocks(ChannelOptions{}.max_blocks, 16);
  std::array<Channel::Completion, 7> completions;
  std::size_t posted = 0;
  std::size_t succeeded = 0;
  allocations_of_thread = locks_of_thread = 0;
  repeat_until([&] {
    for (; posted < kWrites; ++posted) {
      const auto some = std::span(blocks).first(posted % 50 == 0 ? blocks.size() : posted % 4);
      const Channel::Write write{sides.holder.source, sides.holder.target, some, 0, posted % 5 == 0 ? 0U : 1U};
      if (sides.holder.channel.post(write) != Channel::PostResult::ok) break;
    }
    sides.holder.channel.submit();
    sides.owner.channel.poll({});
    for (const auto& completion : std::span(completions).first(sides.holder.channel.poll(completions))) {
      succeeded += completion.fault ? 0U : 1U;
    }
    return succeeded == kWrites;
  });
  const std::pair cost(allocations_of_thread, locks_of_thread);
  EXPECT_EQ(sides.owner.counter(0), kWrites / 5 * 4);
  return cost;
}

TEST(ChannelHotPath, NeitherAllocatesNorLocksOverANic) {
  backend_types().push_back(instant::backend_type());
  const auto [allocations, locks] = cost_of_writes(instant::kTransport);
  backend_types().pop_back();
  EXPECT_EQ(allocations, 0);
  EXPECT_EQ(locks, 0);
}

TEST(ChannelHotPath, TheWrappersSeeWhatOrdinaryTransfersCost) {
  const auto [allocations, locks] = cost_of_writes("shm");
  EXPECT_GT(allocations, 0);
  EXPECT_GT(locks, 0);
}

}  // namespace
}  // namespace crossdock::testing
