#pragma once

// The two sides of a channel's target, for tests. They may be in one process or in two.

#include <gtest/gtest.h>

#include <atomic>
#include <cstring>
#include <numeric>
#include <thread>

#include "crossdock/channel.h"
#include "crossdock/endpoint.h"
#include "engine/os/clock.h"

namespace crossdock::testing {

inline constexpr Duration kPatience = 30s;

/// Calls `step` until it returns true. Throws if that takes too long.
template <class Step>
void repeat_until(const Step& step) {
  for (const Instant deadline = Clock::now() + kPatience; !step(); std::this_thread::sleep_for(20us)) {
    if (Clock::now() > deadline) throw std::runtime_error("the test has waited too long");
  }
}

/// In the virtual machine, each side has two NICs of its own, so that every byte crosses the switch.
inline EndpointOptions options_of_side(const std::string& name, const std::vector<std::string>& transports,
                                       Duration timeout = kPatience) {
  EndpointOptions options{.name = name, .listen = "127.0.0.1", .transports = transports, .timeout = timeout};
  if (transports.front() == "rdma") options.settings["rdma_devices"] = name == "owner" ? "rxe0,rxe1" : "rxe2,rxe3";
  return options;
}

inline std::span<std::uint64_t> words_of(const Region& region) {
  return {static_cast<std::uint64_t*>(region.memory().data), region.nbytes() / sizeof(std::uint64_t)};
}

inline std::uint64_t successes(const std::vector<Channel::Completion>& completions) {
  return static_cast<std::uint64_t>(std::ranges::count_if(completions, [](const auto& one) { return !one.fault; }));
}

struct OwnerSide {
  static constexpr std::uint64_t kBytes = 1 << 20;
  static constexpr std::uint32_t kCounters = 4;

  explicit OwnerSide(const EndpointOptions& options, Place place = {}, Place counters_place = {})
      : endpoint(options),
        memory(endpoint.allocate(kBytes, place)),
        counters(endpoint.allocate(kCounters * sizeof(std::uint64_t), counters_place)) {
    channel.add_counters(counters);
  }

  std::uint64_t counter(std::size_t index) const { return std::atomic_ref(words_of(counters)[index]).load(); }

  Endpoint endpoint;
  Region memory;
  Region counters;
  std::string ticket = endpoint.export_span(memory, Access::write);
  std::string counters_ticket = endpoint.export_span(counters);
  Channel channel = endpoint.channel();
};

struct HolderSide {
  HolderSide(const EndpointOptions& options, const std::string& ticket, const std::string& counters_ticket,
             const ChannelOptions& channel_options = {})
      : endpoint(options),
        memory(endpoint.allocate(OwnerSide::kBytes, channel_options.place)),
        remote(endpoint.open(ticket)),
        counters(endpoint.open(counters_ticket)),
        channel(endpoint.channel(channel_options)) {
    if (!channel_options.place.on_gpu()) std::iota(words_of(memory).data(), &words_of(memory).back() + 1, 1);
  }

  Channel::PostResult post(const std::vector<Channel::Block>& blocks, std::uint32_t add = 1, std::uint32_t counter = 0,
                           std::uint64_t user_data = 0) {
    return channel.post({source, target, blocks, counter, add, user_data});
  }

  /// Polls until that many writes have ended. `meanwhile` is polled too.
  std::vector<Channel::Completion> collect(std::size_t count, Channel* meanwhile = nullptr) {
    std::vector<Channel::Completion> completions(count);
    std::size_t ended = 0;
    repeat_until([&] {
      if (meanwhile) meanwhile->poll({});
      return (ended += channel.poll(std::span(completions).subspan(ended))) == count;
    });
    return completions;
  }

  /// Waits, without polling, until the target has failed.
  Fault await_failure() const {
    repeat_until([this] { return channel.error(target).has_value(); });
    return channel.error(target)->fault();
  }

  Endpoint endpoint;
  Region memory;
  Remote remote;
  Remote counters;
  Channel channel;
  Channel::SourceId source = channel.add_source(memory);
  Channel::TargetId target = channel.add_target(remote, counters);
};

/// Both sides in this process, driven by one thread.
struct BothSides {
  explicit BothSides(const std::vector<std::string>& transports, const ChannelOptions& options = {},
                     Duration timeout = kPatience)
      : owner(options_of_side("owner", transports, timeout), options.place,
              {options.place.on_gpu() ? MemoryKind::pinned : MemoryKind::host}),
        holder(options_of_side("holder", transports, timeout), owner.ticket, owner.counters_ticket, options) {}

  std::vector<Channel::Completion> collect(std::size_t count) { return holder.collect(count, &owner.channel); }

  /// Posts a write, and returns its fault once it has ended.
  std::optional<Fault> write(const std::vector<Channel::Block>& blocks, std::uint32_t add = 1) {
    if (holder.post(blocks, add) != Channel::PostResult::ok) throw std::runtime_error("the write was refused");
    return collect(1).front().fault;
  }

  /// Whether the owner's host memory has the blocks.
  bool has(const std::vector<Channel::Block>& blocks) const {
    const auto* from = static_cast<const char*>(holder.memory.memory().data);
    const auto* to = static_cast<const char*>(owner.memory.memory().data);
    return std::ranges::all_of(blocks, [&](const Channel::Block& block) {
      return std::memcmp(from + block.source_offset, to + block.target_offset, block.nbytes) == 0;
    });
  }

  OwnerSide owner;
  HolderSide holder;
};

/// Blocks of many lengths and alignments, in a shuffled order, which share no byte of the target. They lie in the
/// `count * stride` bytes from `start` on.
inline std::vector<Channel::Block> scattered_blocks(std::size_t count, std::uint64_t stride, std::uint64_t start = 0) {
  std::vector<Channel::Block> blocks;
  for (std::uint64_t index = 0; index < count; ++index) {
    const std::uint64_t place = (index * 7919 + 3) % count;
    blocks.push_back({start + index * stride + index % 3, start + place * stride + index % 5,
                      1 + (index * 2654435761 + stride / 2) % (stride - 5)});
  }
  return blocks;
}

/// The transports between real processes. tests/conformance/test_channels.py chooses those that need a network of
/// their own.
inline std::vector<std::string> process_transports() {
  const char* chosen = getenv("CHANNEL_TESTS_TRANSPORT");  // NOLINT(concurrency-mt-unsafe): no other thread exists
  return chosen ? std::vector<std::string>{chosen} : std::vector<std::string>{"tcp", "shm"};
}

}  // namespace crossdock::testing
