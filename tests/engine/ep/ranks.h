#pragma once

// The ranks of an expert group as threads of one process, and rounds whose sums are checked bit for bit.

#include <gtest/gtest.h>

#include <barrier>
#include <future>
#include <numeric>
#include <random>

#include "engine/ep/group.h"
#include "engine/os/clock.h"

namespace crossdock::ep {

/// Runs the function for every rank at once, each in a thread with an AllGather of its own. Passes on any error.
inline void on_ranks(std::size_t ranks, const std::function<void(std::size_t, const AllGather&)>& function) {
  std::vector<std::string> parts(ranks);
  std::barrier barrier(static_cast<std::ptrdiff_t>(ranks));
  std::vector<std::future<void>> runs;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    runs.push_back(std::async(std::launch::async, function, rank, [&, rank](const std::string& ours) {
      parts[rank] = ours;
      barrier.arrive_and_wait();
      std::vector<std::string> all = parts;
      barrier.arrive_and_wait();
      return all;
    }));
  }
  for (std::future<void>& run : runs) run.get();
}

struct TestGroup {
  std::vector<int> nodes;  ///< Each rank's label.
  /// Each rank's transports. The last entry stands for all further ranks.
  std::vector<std::vector<std::string>> transports;
  bool mask_failures = false;
  int max_tokens = 6;
  int top_k = 3;
  Duration timeout = 120s;
  std::optional<std::int64_t> buffer_bytes;
  std::optional<std::string> relay;

  GroupOptions options_of(std::size_t rank) const {
    return {.rank = static_cast<int>(rank),
            .num_experts = 2 * std::ssize(nodes),
            .hidden = 24,
            .dtype = "float32",
            .top_k = top_k,
            .max_tokens = max_tokens,
            .mask_failures = mask_failures,
            .buffer_bytes = buffer_bytes,
            .relay = relay,
            .node = std::to_string(nodes[rank]),
            .endpoint = {.listen = "127.0.0.1",
                         .transports = transports[std::min(rank, transports.size() - 1)],
                         .timeout = timeout,
                         .settings = {{"rdma_stall_timeout", "30"}}},
            .late_timeout = 120s};
  }
};

/// One rank's dispatch and combine, half by half. Each expert multiplies its rows by a factor of its own.
class Round {
 public:
  /// With `alternates`, the batch is full, and its tokens go to the first expert and the last in turn.
  Round(ExpertGroup& group, const GroupOptions& options, unsigned seed, bool alternates = false)
      : group_(group),
        rank_(options.rank),
        routing_{options.num_experts, options.top_k, options.max_tokens},
        width_(static_cast<std::size_t>(options.hidden)),
        top_k_(static_cast<std::size_t>(options.top_k)),
        handle_(static_cast<std::size_t>(group.handle_layout(routing_).words)) {
    std::minstd_rand random(seed * kMaxRanks + static_cast<unsigned>(rank_) + 1);
    random.discard(1);
    const auto most = static_cast<std::size_t>(options.max_tokens);
    tokens_ = alternates ? most : random() % (most + 1);
    const auto number = [&] { return static_cast<float>(random() % 100'000 + 1) / 7919; };
    std::generate_n(std::back_inserter(x_), tokens_ * width_, number);
    std::generate_n(std::back_inserter(weights_), tokens_ * top_k_, number);
    for (std::size_t index = 0; index < weights_.size(); ++index) {
      const auto any = static_cast<std::int64_t>(random()) % (options.num_experts + 1) - 1;
      experts_.push_back(alternates ? (index / top_k_ % 2 == 0 ? 0 : options.num_experts - 1) : any);
    }
  }

  void send_tokens() {
    auto call = call_for<DispatchCall>(x_);
    call.experts = experts_.data();
    call.weights = weights_.data();
    call.counts = counts_.data();
    call.offsets = offsets_.data();
    slot_ = group_.send_tokens(routing_, call, nullptr);
  }

  void receive_tokens_and_send_results() {
    rows_.resize(static_cast<std::size_t>(group_.await_tokens(slot_, nullptr).count) * width_);
    group_.place_tokens(slot_, {.rows = reinterpret_cast<char*>(rows_.data())}, nullptr);
    for (std::size_t index = 0; index < rows_.size(); ++index)
      rows_[index] *= factor_of(2 * rank_ + (static_cast<int>(index / width_) < offsets_[1] ? 0 : 1));
    slot_ = group_.send_results(routing_, call_for<CombineCall>(rows_), nullptr);
  }

  void receive_sums() {
    std::vector<float> sums(x_.size());
    group_.sum_results(slot_, sums.data(), nullptr);
    const std::vector<int> nodes = group_.info().nodes;
    std::vector<float> expected;
    for (std::size_t index = 0; index < x_.size(); ++index) expected.push_back(expected_sum(index, nodes));
    if (sums != expected) throw std::runtime_error("rank " + std::to_string(rank_) + " has got wrong sums");
  }

 private:
  static float factor_of(std::int64_t expert) { return 1.1F + static_cast<float>(expert); }

  template <class CallType>
  CallType call_for(const std::vector<float>& input) {
    CallType call;
    call.input = reinterpret_cast<const char*>(input.data());
    call.element = Element::fp32;
    call.width = static_cast<int>(width_);
    call.tokens = static_cast<int>(tokens_);
    call.handle = handle_.data();
    return call;
  }

  /// Adds within each rank, then within each node, and then the nodes. Any other order rounds differently.
  float expected_sum(std::size_t index, const std::vector<int>& nodes) const {
    std::vector<float> of_ranks(nodes.size());
    for (std::size_t entry = index / width_ * top_k_; entry < (index / width_ + 1) * top_k_; ++entry) {
      if (experts_[entry] < 0) continue;
      const float weighted = weights_[entry] * (x_[index] * factor_of(experts_[entry]));
      of_ranks[static_cast<std::size_t>(experts_[entry] / 2)] += weighted;
    }
    std::vector<float> of_nodes(nodes.size());
    for (std::size_t rank = 0; rank < nodes.size(); ++rank)
      of_nodes[static_cast<std::size_t>(nodes[rank])] += of_ranks[rank];
    return std::accumulate(of_nodes.begin(), of_nodes.end(), 0.0F);
  }

  ExpertGroup& group_;
  const int rank_;
  const Routing routing_;
  const std::size_t width_;
  const std::size_t top_k_;
  std::vector<int> handle_;
  std::size_t tokens_ = 0;
  std::vector<float> x_, weights_, rows_;
  std::vector<std::int64_t> experts_;
  std::array<int, 2> counts_{};
  std::array<int, 3> offsets_{};
  int slot_ = 0;
};

class Ranks {
 public:
  explicit Ranks(TestGroup spec) : spec_(std::move(spec)), groups_(spec_.nodes.size()) {
    on_ranks(size(), [this](std::size_t rank, const AllGather& all_gather) {
      groups_[rank] = std::make_unique<ExpertGroup>(spec_.options_of(rank), all_gather);
    });
  }
  ~Ranks() {
    for (const auto& group : groups_) group->leave();
  }

  std::size_t size() const { return groups_.size(); }
  ExpertGroup& operator[](std::size_t rank) const { return *groups_[rank]; }
  Round round(std::size_t rank, unsigned seed, bool alternates = false) const {
    return {*groups_[rank], spec_.options_of(rank), seed, alternates};
  }

  /// Runs that many pairs of rounds, with the two of a pair in flight together. A pair is four steps.
  void run_pairs(unsigned pairs, bool alternates = false) {
    on_ranks(size(), [&](std::size_t rank, const AllGather&) {
      for (unsigned seed = seed_; seed < seed_ + 2 * pairs; seed += 2) {
        std::array both{round(rank, seed, alternates), round(rank, seed + 1, alternates)};
        for (Round& one : both) one.send_tokens();
        for (Round& one : both) one.receive_tokens_and_send_results();
        for (Round& one : both) one.receive_sums();
      }
    });
    seed_ += 2 * pairs;
  }

  std::int64_t total(std::int64_t ProxyStats::* field) const {
    std::int64_t sum = 0;
    for (const auto& group : groups_) sum += group->info().proxy.*field;
    return sum;
  }

 private:
  const TestGroup spec_;
  std::vector<std::unique_ptr<ExpertGroup>> groups_;
  unsigned seed_ = 0;
};

}  // namespace crossdock::ep
