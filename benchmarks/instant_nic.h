#pragma once

// A NIC that moves no bytes and completes every chain at once, so that only the engine's own cost is left. It allocates
// nothing and takes no lock after it has connected.

#include <algorithm>
#include <map>
#include <mutex>

#include "engine/channel/ring.h"
#include "engine/os/text.h"
#include "engine/rdma/nic_backend.h"

namespace crossdock::instant {

inline constexpr const char* kTransport = "instant";

/// The processor time that posting spends on each work request.
inline Duration driver_cost{};

/// An immediate goes straight into the other end's completions, so one thread must drive both ends that exchange them.
class InstantQueues final : public QueuePairs {
 public:
  explicit InstantQueues(const QueueOptions& options) : depth_(options.depth) {
    completions_->reserve(options.count * options.depth + options.receives);
    const std::scoped_lock lock(network().mutex);
    network().ends[address()] = completions_;
  }

  QueueLimits limits() const override { return {depth_, 8, 128, 1 << 30}; }
  std::string address() const override { return fmt::to_string(fmt::ptr(completions_.get())); }
  void connect(std::string_view address) override {
    const std::scoped_lock lock(network().mutex);
    other_end_ = network().ends.at(std::string(address)).lock();
  }

  void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> /*sges*/,
            std::optional<std::uint32_t> immediate) override {
    if (driver_cost > 0ns) {
      for (const Instant end = Clock::now() + driver_cost * std::ssize(chain); Clock::now() < end;) continue;
    }
    if (immediate) other_end_->push() = {.kind = Completion::Kind::received, .immediate = *immediate};
    completions_->push() = {.queue = queue};
  }
  std::size_t poll(std::span<Completion> out) override {
    const std::size_t count = std::min(out.size(), completions_->size());
    for (Completion& completion : out.first(count)) completion = completions_->pop();
    return count;
  }
  int arm() override { return -1; }

 private:
  struct Network {
    std::mutex mutex;
    std::map<std::string, std::weak_ptr<Ring<Completion>>> ends;
  };
  static Network& network() {
    static Network only;
    return only;
  }

  unsigned depth_;
  const std::shared_ptr<Ring<Completion>> completions_ = std::make_shared<Ring<Completion>>();
  std::shared_ptr<Ring<Completion>> other_end_;
};

class InstantNic final : public Nic {
 public:
  std::uint64_t largest_region() const override { return -1ULL; }
  std::unique_ptr<MemoryRegion> register_memory(const MemoryRequest& /*request*/) override {
    return std::make_unique<MemoryRegion>();
  }
  std::unique_ptr<QueuePairs> create_queue_pairs(const QueueOptions& options) override {
    return std::make_unique<InstantQueues>(options);
  }
};

/// The row for the table of backends. An endpoint gets one NIC for each of its threads.
inline BackendType backend_type() {
  const auto make = [](const BackendContext& context) {
    std::vector<Port> ports;
    for (std::uint64_t index = 0; index < context.settings.threads; ++index) {
      ports.push_back({std::make_shared<InstantNic>(), {fmt::format("nic{}", index), 1, index}, 50'000'000'000});
    }
    return make_nic_backend(kTransport, context, ports, [](const Buffer&) { return Distances{}; });
  };
  return {kTransport, "", false, [](const Settings&, bool) { return std::string(); }, make};
}

}  // namespace crossdock::instant
