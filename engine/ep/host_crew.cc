// The stages on one thread of the host.

#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>
#include <vector>

#include "engine/ep/host_rows.h"
#include "engine/ep/launch.h"
#include "engine/ep/stages.h"
#include "engine/os/copy.h"
#include "engine/os/system.h"

namespace crossdock::ep {
namespace {

// A result this large won't stay in the cache, so its stores go round it.
constexpr std::int64_t kWorthStreaming = 4 << 20;

/// Of the stage that this thread runs.
thread_local Poller* current_poller = nullptr;

class HostCrew {
 public:
  static constexpr bool kWaitsInTurn = true;

  static Word load(const Word* word) {
    return std::atomic_ref(*const_cast<Word*>(word)).load(std::memory_order_acquire);
  }
  static Word peek(const Word* word) { return *word; }
  static void store(Word* word, Word value, Word* another = nullptr) {
    std::atomic_ref(*word).store(value);
    os::futex_wake(word);
    if (another) store(another, value);
  }
  static bool claim(Word* word, Word value) { return *word == 0 && (*word = value) != 0; }
  static void fence() { std::atomic_thread_fence(std::memory_order_seq_cst); }
  static Word now() { return static_cast<Word>(Clock::now().time_since_epoch().count()); }
  static void pause(const Word* flag, Word seen) {
    if (!flag) return static_cast<void>(sched_yield());
    Poller* poller = current_poller;
    poller->tick();
    current_poller = poller;  // a signal handler may have run another group's stage
    os::futex_wait(flag, static_cast<std::uint32_t>(seen), 5ms);
  }
  static void ring(Desk& desk) { ring_doorbell(desk); }

  static bool any(bool condition) { return condition; }
  static bool is_first_block() { return true; }
  static bool is_last_block() { return true; }
  static void go_on_alone() {}
  int* scratch() { return scratch_.data(); }
  static void scan(int* values, int count) {
    values[count] = 0;
    std::exclusive_scan(values, values + count + 1, values, 0,
                        [](int sum, int value) { return add_saturating(sum, value); });
  }
  static void fill(char* bytes, std::int64_t count, int value) { std::fill_n(bytes, count, static_cast<char>(value)); }

  template <class Function>
  static void each(int count, const Function& function) {
    for (int index = 0; index < count; ++index) function(index);
  }
  template <class Function>
  static void share_out(int count, const Function& function) {
    each(count, function);
  }

  template <class Function>
  static void each_everywhere(int count, const Function& function) {
    each(count, function);
  }

  static void count_entries(const Step<HostCrew>& step, const Parcel& parcel) {
    const Shape& shape = step.shape;
    int* counts = parcel.counts();
    std::fill_n(counts, shape.expert_counts_at() + shape.experts, 0);
    for (int index = 0; index < step.call.tokens * shape.top_k; ++index) {
      Entry* entry = parcel.entries() + index;
      *entry = step.entry_of(index);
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
  static void spread(const AnyJob& job, bool /*spares_first_block*/) {
    const Call& call = job.step.call;
    const bool streaming = std::int64_t{call.tokens} * call.shape.top_k * call.row_bytes > kWorthStreaming;
    for_each_token(job, [&](Row source, std::span<const Term> targets) {
      if (job.quantizes()) {
        quantize_row(call.element, call.scaling, call.width, source.bytes, targets.front().row);
        source = targets.front().row;
        targets = targets.subspan(1);
      }
      for (const Term& target : targets) {
        copy(source.bytes, target.row.bytes, call.row_bytes, streaming);
        for (std::int64_t at = 0; at < call.scale_bytes; at += 4)
          std::memcpy(target.row.scales + at * job.scale_stride(), source.scales + at, 4);
      }
    });
  }

  template <class AnyJob>
  static void sum(const AnyJob& job) {
    const Call& call = job.step.call;
    for_each_token(job, [&](const Row& target, std::span<const Term> terms) {
      if (job.keeps_apart()) {
        for (const Term& term : terms)
          copy(term.row.bytes, job.row(target.bytes, term.key).bytes, call.row_bytes, false);
        return;
      }
      if (AnyJob::kCopies && terms.size() == 1 && !call.weighted)
        return copy(terms[0].row.bytes, target.bytes, call.row_bytes, false);
      sum_rows(call.element, call.width, terms, target.bytes);
    });
  }

 private:
  static void copy(const char* from, char* to, int count, bool streaming) {
    const auto size = static_cast<std::uint64_t>(count);
    if (!streaming) return static_cast<void>(std::memcpy(to, from, size));
    os::copy(Layout(Pattern::run(os::address_of(from), size)), Layout(Pattern::run(os::address_of(to), size)), true);
  }

  template <class AnyJob, class Move>
  static void for_each_token(const AnyJob& job, const Move& move) {
    std::vector<Term> terms;
    for (int source = 0; source < job.sources(); ++source) {
      for (int token = 0; token < job.tokens(source); ++token, terms.clear()) {
        unsigned present = 0;
        for (int k = 0; k < job.entries(); ++k) {
          const Term term = job.term(source, token, k);
          present |= term.key != Term::kNone ? 1U << k : 0;
          const auto place = std::ranges::lower_bound(terms, term.key, {}, &Term::key);
          if (term.key != Term::kNone && (place == terms.end() || place->key != term.key)) terms.insert(place, term);
        }
        job.note(source, token, present);
        if (!terms.empty() || AnyJob::kZeroes) move(job.pivot(source, token), terms);
      }
    }
  }

  std::array<int, 2 * kMaxExperts + 1> scratch_;
};

}  // namespace

void ring_doorbell(Desk& desk) {
  std::atomic_ref(desk.doorbell).fetch_add(1);
  os::futex_wake(&desk.doorbell);
}

void run_on_host(const Call& call, Stage stage, const Poll& poll) {
  Poller poller(poll);
  current_poller = &poller;
  HostCrew crew;
  run_stage(crew, call, stage);
  current_poller = nullptr;
}

}  // namespace crossdock::ep
