// Measures what a channel itself spends on a write, and on each further block, over a NIC that completes at once. One
// thread drives both ends, so a counted write's time includes the owner's poll, its atomic and its acknowledgement.

#include <algorithm>
#include <cstdio>
#include <random>

#include "benchmarks/instant_nic.h"
#include "crossdock/channel.h"
#include "engine/os/mapping.h"

namespace crossdock {
namespace {

constexpr std::uint64_t kBlockBytes = 4096;
constexpr std::uint64_t kBufferBytes = 1 << 30;
constexpr std::size_t kListedBlocks = 16384;
constexpr std::size_t kManyBlocks = 128;
constexpr std::size_t kRepeats = 15;
constexpr double kMostForWrite = 100;
constexpr double kMostForBlock = 15;

// The thread never waits, so its processor time is all of its time, less what other processes take from a busy machine.
Duration thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

class Pair {
 public:
  Pair() {
    owners_.add_counters(counter_);
    source_ = holders_.add_source(holder_.register_memory({.data = ours_.data(), .nbytes = kBufferBytes}));
    const Region theirs = owner_.register_memory({.data = theirs_.data(), .nbytes = kBufferBytes});
    target_ = holders_.add_target(holder_.open(owner_.export_span(theirs)), holder_.open(owner_.export_span(counter_)));
    if (holders_.path(target_) != "nic") throw std::runtime_error("the channel doesn't use the NIC");
    std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): every run takes the same blocks
    const auto offset = [&] { return random() % (kBufferBytes / kBlockBytes) * kBlockBytes; };
    for (Channel::Block& block : blocks_) block = {offset(), offset(), kBlockBytes};
  }

  /// Returns the median time of a write, in nanoseconds. Each round posts `batch` writes, and polls until all have
  /// ended.
  double time(std::size_t blocks, std::size_t batch, std::uint32_t add) {
    const std::size_t rounds = (1 << 21) / batch / (8 + blocks);
    std::array<double, kRepeats> times{};
    for (double& time : times) {
      const std::uint64_t before = owner_.wait_signal(counter_, 0, 0s);
      const Duration began = thread_time();
      for (std::size_t round = 0; round < rounds; ++round) run_round(blocks, batch, add);
      time = static_cast<double>((thread_time() - began).count()) / static_cast<double>(rounds * batch);
      if (owner_.wait_signal(counter_, 0, 0s) - before != rounds * batch * add) {
        throw std::runtime_error("the counter is wrong");
      }
    }
    std::ranges::sort(times);
    return times[kRepeats / 2];
  }

 private:
  void run_round(std::size_t blocks, std::size_t batch, std::uint32_t add) {
    for (std::size_t index = 0; index < batch; ++index) {
      if (next_ + blocks > kListedBlocks) next_ = 0;
      const Channel::Write write{source_, target_, {&blocks_[std::exchange(next_, next_ + blocks)], blocks}, 0, add};
      if (holders_.post(write) != Channel::PostResult::ok) throw std::runtime_error("a write was refused");
    }
    holders_.submit();
    for (std::size_t ended = 0; ended < batch;) {
      if (add != 0) owners_.poll({});
      const std::size_t count = holders_.poll(completions_);
      for (std::size_t index = 0; index < count; ++index) {
        if (completions_[index].fault) throw std::runtime_error("a write has failed");
      }
      ended += count;
    }
  }

  const EndpointOptions options_{.listen = "127.0.0.1", .transports = {{instant::kTransport}}};
  const os::Mapping ours_{kBufferBytes};
  const os::Mapping theirs_{kBufferBytes};
  Endpoint owner_{options_};
  Endpoint holder_{options_};
  const Region counter_ = owner_.allocate(8);
  Channel owners_ = owner_.channel();
  Channel holders_ = holder_.channel();
  Channel::SourceId source_{};
  Channel::TargetId target_{};
  std::vector<Channel::Block> blocks_ = std::vector<Channel::Block>(kListedBlocks);
  std::size_t next_ = 0;
  std::array<Channel::Completion, 32> completions_;
};

}  // namespace
}  // namespace crossdock

int main() try {
  using namespace crossdock;
  backend_types().push_back(instant::backend_type());
  Pair pair;
  bool met = true;
  std::puts("counted  writes for each poll  ns a write  ns a further block");
  for (const std::uint32_t add : {1U, 0U}) {
    for (const std::size_t batch : {1U, 16U}) {
      const double write = pair.time(1, batch, add);
      const double block = (pair.time(kManyBlocks, batch, add) - write) / (kManyBlocks - 1);
      std::printf("%7s %21zu %11.1f %19.1f\n", add != 0 ? "yes" : "no", batch, write, block);
      met &= write <= kMostForWrite && block <= kMostForBlock;
    }
  }
  std::printf("The target of %.0f ns a write and %.0f a further block is %s.\n", kMostForWrite, kMostForBlock,
              met ? "met" : "missed");
  return met ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
