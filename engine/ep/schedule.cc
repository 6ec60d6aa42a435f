#include "engine/ep/schedule.h"

#include <algorithm>
#include <utility>

namespace crossdock::ep {
namespace {

// A stage that waits for its own node runs one iteration behind. One that waits for the wire leaves it two chunks more.
constexpr int kNodeLag = 1;
constexpr int kWireLag = 3;

}  // namespace

Schedule::Schedule(const Shape& shape, int most_tokens)
    : chunk_tokens_(shape.chunk_tokens), window_chunks_(shape.window_chunks) {
  limit_to(most_tokens);
}

Schedule::Schedule(const DispatchCall& call) : Schedule(call.shape, call.shape.max_tokens) {
  input_chunks_ = std::max((call.tokens + chunk_tokens_ - 1) / chunk_tokens_, 1);
  serves_peers_ = call.shape.is_gateway;
  has_middle_ = call.shape.is_gateway && call.shape.host_relay;
  must_count_ = call.counts_first();
  middle_lag_ = kWireLag;
  last_lag_ = has_middle_ ? kNodeLag : kWireLag;
}

Schedule::Schedule(const CombineCall& call) : Schedule(call.shape, call.most_tokens) {
  input_chunks_ = chunks_;
  is_combine_ = true;
  serves_peers_ = !call.shape.expand && call.shape.allows_in_place();
  has_middle_ = call.shape.is_gateway;
  middle_lag_ = kNodeLag;
  last_lag_ = kWireLag;
}

void Schedule::limit_to(int most_tokens) {
  chunks_ = std::max((most_tokens + chunk_tokens_ - 1) / chunk_tokens_, 1);
  if (chunks_ > window_chunks_) chunks_ = static_cast<int>(round_up(chunks_, window_chunks_));
}

Iteration Schedule::plan(Until until) const {
  const bool only_sends = until == Until::sent;
  const int first_end = std::min(chunks_, last_ + window_chunks_);
  const bool first_goes_on = first_ < first_end;
  // A stage catches up when those before it can't go on.
  const auto is_due = [&](int done, int before, int lag, bool before_goes_on) {
    return done < std::min(before, chunks_) && (before - done >= lag || !before_goes_on);
  };
  Iteration iteration;
  if (has_middle_ && (is_combine_ || !only_sends) && is_due(middle_, first_, middle_lag_, first_goes_on))
    iteration.middle = chunk_at(middle_);
  if (!only_sends && is_due(last_, has_middle_ ? middle_ : first_, last_lag_, first_goes_on || iteration.middle))
    iteration.last = chunk_at(last_);
  if (first_goes_on || (iteration.last && first_ < chunks_)) iteration.first = chunk_at(first_);
  return iteration;
}

bool Schedule::await_inputs(const Iteration& planned, Iteration& iteration) {
  if (planned.middle.index >= awaited_middle_) iteration.next_middle = chunk_at(awaited_middle_++);
  if (planned.last.index >= awaited_last_) iteration.next_last = chunk_at(awaited_last_++);
  return iteration.next_middle || iteration.next_last;
}

std::optional<Iteration> Schedule::next(Until until) {
  const bool begins = !std::exchange(has_begun_, true);
  if (begins && must_count_) return Iteration{.counts = true, .begins = true};
  Iteration iteration = plan(until);
  if (Iteration waits; await_inputs(iteration, waits)) return waits;
  if (!(iteration.first || iteration.middle || iteration.last) || (iteration.last && until != Until::done)) return {};

  first_ += iteration.first ? 1 : 0;
  middle_ += iteration.middle ? 1 : 0;
  last_ += iteration.last ? 1 : 0;
  // The empty chunks of a dispatch's first window aren't sent.
  if (first_ >= input_chunks_) first_ = std::max(first_, window_chunks_);
  iteration.begins = begins;
  iteration.ends = last_ == chunks_;
  await_inputs(plan(until), iteration);
  return iteration;
}

}  // namespace crossdock::ep
