// Measures what the engine itself spends on each block of 4 KiB, over NICs that move nothing and finish at once. It
// then repeats that with a driver that spends processor time on each work request, which shows how well threads share
// that cost.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>

#include "benchmarks/instant_nic.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kBlockBytes = 4096;
constexpr std::size_t kBlocks = 16384;
constexpr std::size_t kSlots = 1 << 18;
constexpr std::size_t kInFlight = 4;

std::vector<std::int64_t> random_ids(unsigned seed) {
  std::vector<std::int64_t> ids(kSlots);
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::shuffle(ids, std::mt19937(seed));
  ids.resize(kBlocks);
  return ids;
}

double nanoseconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return 1e9 * static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec);
}

void measure(unsigned nics, Action action) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread exists
  setenv("CROSSDOCK_THREADS", fmt::to_string(nics).c_str(), 1);
  const EndpointOptions options{.listen = "127.0.0.1", .transports = {{instant::kTransport}}};
  const os::Mapping ours(kSlots * kBlockBytes);
  const os::Mapping theirs(kSlots * kBlockBytes);
  Endpoint owner(options);
  Endpoint holder(options);
  const Region local = holder.register_memory({.data = ours.data(), .nbytes = kSlots * kBlockBytes});
  const Remote remote =
      holder.open(owner.export_span(owner.register_memory({.data = theirs.data(), .nbytes = kSlots * kBlockBytes})));
  const std::array ids = {random_ids(1), random_ids(2)};

  const auto run = [&](std::size_t requests) {
    std::deque<Transfer> posted;
    for (; requests > 0; --requests) {
      const Span local_blocks = local.blocks(ids[0], {kBlockBytes});
      const RemoteSpan remote_blocks = remote.blocks(ids[1], {kBlockBytes});
      posted.push_back(action == Action::write ? holder.write(local_blocks, remote_blocks)
                                               : holder.read(remote_blocks, local_blocks));
      for (; posted.size() > (requests > 1 ? kInFlight - 1 : 0); posted.pop_front()) posted.front().wait();
    }
  };
  run(50);
  constexpr std::size_t kRequests = 400;
  const std::array began = {nanoseconds_on(CLOCK_MONOTONIC), nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID)};
  run(kRequests);
  std::printf("%9d %17u %6s %8.1f %13.1f\n", static_cast<int>(instant::driver_cost.count()), nics,
              action == Action::write ? "write" : "read",
              (nanoseconds_on(CLOCK_MONOTONIC) - began[0]) / (kRequests * kBlocks),
              (nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) - began[1]) / (kRequests * kBlocks));
}

}  // namespace
}  // namespace crossdock

int main() try {
  using namespace crossdock;
  backend_types().push_back(instant::backend_type());
  std::puts("driver ns  NICs and threads         wall ns  processor ns");
  for (const Duration cost : {0ns, 200ns}) {
    instant::driver_cost = cost;
    for (unsigned nics = 1; nics <= std::min(os::usable_cores(), 8U); nics *= 2) {
      for (const Action action : {Action::write, Action::read}) measure(nics, action);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
