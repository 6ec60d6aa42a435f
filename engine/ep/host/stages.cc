// The ThreadGroup of a CPU group: the calling thread does all the work of a stage.

#include "engine/ep/host/stages.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "engine/ep/host/rows.h"
#include "engine/ep/protocol/stages.h"
#include "engine/os/copy.h"
#include "engine/os/system.h"

namespace crossdock::ep {
namespace {

// Outputs this large won't stay in the CPU's cache, so they are written with streaming stores, which bypass it.
constexpr std::int64_t kStreamingThreshold = 4 << 20;

/// What the static methods of HostThread need of the stage that this thread is running. Stages may nest, since a signal
/// handler within a wait may run another group's.
struct RunningStage {
  RunningStage(const Poll& poll, const WakeProxy& its_wake_proxy)
      : poller(poll), wake_proxy(its_wake_proxy), outer(std::exchange(current, this)) {}
  RunningStage(const RunningStage&) = delete;
  RunningStage& operator=(const RunningStage&) = delete;
  ~RunningStage() { current = outer; }

  static inline thread_local RunningStage* current = nullptr;
  Poller poller;
  const WakeProxy& wake_proxy;
  RunningStage* outer;
};

class HostThread {
 public:
  static constexpr bool kWaitsSequentially = true;

  static void store(u64* word, u64 value, u64* second = nullptr) {
    std::atomic_ref(*word).store(value);
    os::futex_wake(word);
    if (second) store(second, value);
  }
  static void store_after_fence(u64* word, u64 value) { store(word, value); }
  static bool set_if_zero(u64* word, u64 value) { return *word == 0 && (*word = value) != 0; }
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
  static bool spin(const u64* flag, u64 value, u64 deadline) {
    for (; device::now() < deadline; sched_yield()) {
      if (device::load_acquire(flag) >= value) return true;
    }
    return false;
  }
  static void pause(const u64* flag, u64 seen) {
    RunningStage::current->poller.tick();
    os::futex_wait(flag, static_cast<std::uint32_t>(seen), 5ms);
  }
  static void wake_proxy() { RunningStage::current->wake_proxy(); }

  static bool any(bool condition) { return condition; }
  static bool is_first_block() { return true; }
  static bool is_last_block() { return true; }
  static void let_next_iteration_start() {}
  static void detach_from_grid() {}
  int* scratch() { return scratch_.data(); }
  static void exclusive_scan(int* values, int count) {
    values[count] = 0;
    std::exclusive_scan(values, values + count + 1, values, 0,
                        [](int sum, int value) { return add_saturating(sum, value); });
  }
  static void fill(char* bytes, std::int64_t count, int value) { std::fill_n(bytes, count, static_cast<char>(value)); }
  static void copy_bytes(char* to, const char* from, std::int64_t count, Blocks /*which*/) {
    std::copy_n(from, count, to);
  }

  template <class Function>
  static void for_each(int count, const Function& function) {
    for (int index = 0; index < count; ++index) function(index);
  }
  template <class Function>
  static void start_each(int count, const Function& function) {
    for_each(count, function);
  }
  template <class Function>
  static void start_one(const Function& function) {
    function(0);
  }
  template <class Function>
  static void for_each_by_warp(int count, const Function& function) {
    for_each(count, function);
  }

  template <class Function>
  static void for_each_in_grid(int count, const Function& function) {
    for_each(count, function);
  }

  static void count_entries(const Step<HostThread, DispatchCall>& step, const TokenMessage& message) {
    const Shape& shape = step.shape;
    int* counts = message.counts();
    std::fill_n(counts, shape.expert_counts_at() + shape.experts, 0);
    for (int index = 0; index < step.call.tokens * shape.top_k; ++index) {
      Entry* entry = message.entries() + index;
      *entry = step.read_entry(index);
      if (entry->expert < 0) continue;
      const int bin = shape.bin_of(entry->expert);
      const auto shares_row = [&](const Entry& other) {
        return other.expert >= 0 && shape.bin_of(other.expert) == bin;
      };
      const Entry* sibling = std::find_if(entry - index % shape.top_k, entry, shares_row);
      entry->position = sibling == entry ? counts[bin]++ : sibling->position;
      if (!shape.expand) ++counts[shape.expert_counts_at() + entry->expert];
    }
  }

  template <class AnyJob>
  static void copy_rows(const AnyJob& job, Blocks /*which*/) {
    const DispatchCall& call = job.step.call;
    const bool streaming = std::int64_t{call.tokens} * call.shape.top_k * call.row_bytes > kStreamingThreshold;
    for_each_token(job, [&](int /*rank*/, Row source, std::span<const Operand> targets) {
      if (job.quantizes()) {
        quantize_row(call.element, call.fp8, call.width, source.bytes, targets.front().row);
        source = targets.front().row;
        targets = targets.subspan(1);
      }
      for (const Operand& target : targets) {
        copy(source.bytes, target.row.bytes, call.row_bytes, streaming);
        for (std::int64_t at = 0; at < call.scale_bytes; at += 4)
          std::memcpy(target.row.scales + at * job.scale_stride(), source.scales + at, 4);
      }
    });
  }

  template <class AnyJob>
  static void sum_rows(const AnyJob& job, Blocks /*which*/) {
    const CombineCall& call = job.step.call;
    for_each_token(job, [&](int source, const Row& target, std::span<const Operand> operands) {
      if (job.per_expert_rows()) {
        for (int index = 0; const Operand& operand : operands) {
          const Row row = job.message_row(target.bytes, job.is_packed(source) ? index++ : operand.key);
          copy(operand.row.bytes, row.bytes, call.row_bytes, false);
        }
        return;
      }
      if (AnyJob::kCopiesSingleOperand && operands.size() == 1 && !call.weighted)
        return copy(operands[0].row.bytes, target.bytes, call.row_bytes, false);
      sum_row(call.element, call.width, operands, target.bytes);
    });
  }

 private:
  static void copy(const char* from, char* to, int count, bool streaming) {
    const auto size = static_cast<std::uint64_t>(count);
    if (!streaming) return static_cast<void>(std::memcpy(to, from, size));
    os::copy(Layout(Pattern::run(os::address_of(from), size)), Layout(Pattern::run(os::address_of(to), size)), true);
  }

  /// Calls `move` with each token's row and its operands, sorted by key and without duplicates.
  template <class AnyJob, class Move>
  static void for_each_token(const AnyJob& job, const Move& move) {
    std::vector<Operand> operands;
    for (int source = 0; source < job.sources(); ++source) {
      const int end = job.first_token() + job.step.shape.tokens_in(job.chunk, job.tokens(source));
      for (int token = job.first_token(); token < end; ++token, operands.clear()) {
        for (int k = 0; k < job.entries(); ++k) {
          const Operand operand = job.operand(source, token, k);
          const auto place = std::ranges::lower_bound(operands, operand.key, {}, &Operand::key);
          if (operand.key != Operand::kNone && (place == operands.end() || place->key != operand.key))
            operands.insert(place, operand);
        }
        if (!operands.empty() || AnyJob::kZeroesEmptyRows) move(source, job.token_row(source, token), operands);
      }
    }
  }

  std::array<int, kScratchWords> scratch_;
};

}  // namespace

void run_on_host(const DispatchCall& call, const Iteration& iteration, const Poll& poll, const WakeProxy& wake_proxy) {
  RunningStage running(poll, wake_proxy);
  HostThread thread;
  run_iteration(thread, call, iteration);
}

void run_on_host(const CombineCall& call, const Iteration& iteration, const Poll& poll, const WakeProxy& wake_proxy) {
  RunningStage running(poll, wake_proxy);
  HostThread thread;
  run_iteration(thread, call, iteration);
}

void run_on_host(const ControlCall& call, const Poll& poll, const WakeProxy& wake_proxy) {
  RunningStage running(poll, wake_proxy);
  HostThread thread;
  run_control(thread, call);
}

}  // namespace crossdock::ep
