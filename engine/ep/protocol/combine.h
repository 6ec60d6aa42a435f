#pragma once

// The iterations of a combine.

#include "engine/ep/protocol/combine_jobs.h"

namespace crossdock::ep {

template <ThreadGroup Threads>
class Combine {
 public:
  CROSSDOCK_DEVICE Combine(Threads& threads, const CombineCall& call, const Iteration& iteration)
      : threads_(threads), step_(call, iteration.begins), call_(call), shape_(call.shape), iteration_(iteration) {}

  CROSSDOCK_DEVICE void run() {
    const bool had_failed = threads_.any(step_.has_failed_before(iteration_));
    if (!had_failed) {
      // With a host relay, some blocks write to the host while the others read from it, since the bus does both at
      // once.
      const bool is_duplex =
          shape_.host_relay && iteration_.last && (shape_.is_gateway ? iteration_.middle : iteration_.first);
      const Blocks senders = is_duplex ? Blocks::lower_half : Blocks::all;
      if (iteration_.begins) write_head();
      if (iteration_.first && !call_.in_place)
        threads_.sum_rows(RankSumJob<Threads>{{{step_, iteration_.first}}}, shape_.is_gateway ? Blocks::all : senders);
      if (iteration_.middle) threads_.sum_rows(NodeSumJob<Threads>{{{step_, iteration_.middle}}}, senders);
      if (iteration_.last)
        threads_.sum_rows(FinalSumJob<Threads>{{{{step_, iteration_.last}}}},
                          is_duplex ? Blocks::upper_half : Blocks::all);
    }
    if (iteration_.ends) return finish(had_failed);
    if (!threads_.is_last_block()) return;
    if (iteration_.begins) threads_.start_one([&](int) { step_.begin(); });
    if (const Chunk chunk = shape_.is_gateway ? iteration_.middle : iteration_.first; chunk && shape_.nodes > 1)
      send_far(chunk);
    if (iteration_.first) announce_staged(iteration_.first);
    if (const Chunk chunk = shape_.is_gateway ? iteration_.next_middle : iteration_.next_last) await_staged(chunk);
    if (iteration_.next_last && shape_.nodes > 1) await_far(iteration_.next_last);
  }

 private:
  CROSSDOCK_DEVICE void write_head() {
    const TokenMessage own = step_.message_from(shape_.rank);
    threads_.for_each_in_grid(call_.in_place ? shape_.ranks : 1, [&](int source) {
      if (source == 0) own.header() = step_.header();
      if (call_.in_place) own.counts()[source] = step_.handle.first_row(0, source);
    });
  }

  /// Whether any rank has a message for the chunk.
  CROSSDOCK_DEVICE bool exists(Chunk chunk) const {
    return chunk.index == 0 || step_.has_message(chunk, step_.handle.most_tokens());
  }

  CROSSDOCK_DEVICE void announce_staged(Chunk chunk) {
    threads_.start_each(shape_.ranks, [&](int rank) {
      Flags* flags = step_.state.peers[rank].flags;
      const bool failed = step_.failed();
      if (!flags || failed || step_.is_masked(rank) || !exists(chunk)) return;
      // Raise the counts' flag too. A peer that is wrongly in an in-place dispatch is waiting for that flag, and can
      // then see that the calls differ.
      u64* counts_ready = iteration_.begins ? &flags->counts_ready[step_.buffer_of(chunk)][shape_.rank] : nullptr;
      Threads::store(&flags->ready[step_.flags_of(chunk) + shape_.rank], step_.window_of(chunk), counts_ready);
    });
  }

  CROSSDOCK_DEVICE void send_far(Chunk chunk) {
    threads_.start_each(shape_.ranks, [&](int source) {
      if (step_.failed() || !step_.serves(source) || step_.is_masked(source)) return;
      const PackingIndex packing = step_.handle.packing_from(source);
      if (!step_.has_message(chunk, packing.tokens)) return;
      step_.send_far(source, step_.state.far[source].sums_out, chunk, 0,
                     packed_rows(shape_, packing, chunk, call_.per_expert_rows));
    });
    Threads::wake_proxy();
  }

  /// Waits for the ranks that this one maps, and notes whose outputs can be read in place.
  CROSSDOCK_DEVICE void await_staged(Chunk chunk) {
    const bool may_be_in_place = chunk.index == 0 && !shape_.expand;
    bool found_in_place = false;
    const auto all = [&](int rank) {
      const bool comes = !step_.is_far(rank) && exists(chunk);
      return Awaited{comes ? step_.state.peers[rank].tokens_flag + step_.flags_of(chunk) : nullptr, rank};
    };
    threads_.start_each(shape_.ranks, [&](int rank) {
      const TokenMessage theirs = step_.message_from(rank);
      const bool has_come = !step_.failed() && all(rank).flag && step_.await_message(rank, chunk, theirs, all);
      if (!may_be_in_place) return;
      step_.state.peer_rows[rank] = has_come && theirs.header().in_place != 0 ? rows_in_place(rank, theirs) : nullptr;
      found_in_place |= step_.state.peer_rows[rank] != nullptr;
    });
    if (!may_be_in_place) return;
    const bool reads_in_place = threads_.any(found_in_place);
    threads_.start_one([&](int) { step_.state.reads_in_place = reads_in_place; });
  }

  /// Where the rank's expert outputs for this rank's tokens begin.
  CROSSDOCK_DEVICE char* rows_in_place(int rank, const TokenMessage& theirs) const {
    const int loan = theirs.header().loan;
    char* base = step_.state.peers[rank].arena;
    if (loan >= 0 && rank != shape_.rank) {
      const u64 address = loan < kMaxLoans ? device::load_acquire(&step_.state.mailbox->loans[loan][rank]) : 0;
      if (address == 0) step_.fail(Failure::Cause::gone, rank);
      base = reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
    }
    return base + theirs.header().offset + std::int64_t{theirs.counts()[shape_.rank]} * call_.row_bytes;
  }

  CROSSDOCK_DEVICE void await_far(Chunk chunk) {
    const auto all = [&](int rank) {
      const bool comes = step_.is_served_by(rank) && step_.has_message(chunk, call_.tokens);
      return Awaited{comes ? &step_.state.mailbox->arrived[step_.flags_of(chunk) + rank] : nullptr, rank};
    };
    threads_.start_each(shape_.ranks, [&](int rank) {
      if (!step_.failed() && all(rank).flag)
        step_.await_message(rank, chunk, step_.in_relay(step_.state.far[rank].sums_in_at, chunk), all);
    });
  }

  CROSSDOCK_DEVICE void finish(bool had_failed) {
    if (!had_failed) {
      threads_.for_each_in_grid(1, [&](int) { step_.end(); });
      // A peer that masks this rank, or that fails, may overwrite rows while this rank is reading them.
      const bool checks_again = shape_.mask_failures || (!shape_.expand && step_.state.reads_in_place != 0);
      if (!checks_again || !threads_.is_last_block()) return;
      threads_.for_each(1, [&](int) { step_.check_peer_failure(); });
      if (!threads_.any(step_.failed())) return shape_.mask_failures ? void() : await_readers();
      threads_.detach_from_grid();
    }
    fill_with_nan();
  }

  /// The caller may overwrite its expert outputs as soon as this call ends. So a rank whose outputs are read in place
  /// waits until every peer is done reading.
  CROSSDOCK_DEVICE void await_readers() {
    threads_.for_each(shape_.ranks, [&](int rank) {
      if (step_.state.peer_rows[rank])
        Threads::store(&step_.state.peers[rank].flags->done_reading[shape_.rank], step_.number + 1);
    });
    const auto all = [&](int rank) { return Awaited{&step_.self().flags->done_reading[rank], rank}; };
    if (!call_.in_place) return;
    threads_.start_each(shape_.ranks, [&](int rank) { step_.await(rank, step_.number + 1, all); });
    if (call_.loan < 0 || threads_.any(step_.failed())) return;
    threads_.start_one(
        [&](int) { device::store_relaxed(&step_.state.mailbox->loan_uses[call_.loan], call_.loan_use); });
  }

  /// Marks the output of a failed call. Bytes of all ones are NaN in every format.
  CROSSDOCK_DEVICE void fill_with_nan() {
    threads_.for_each_by_warp(call_.tokens, [&](int token) {
      threads_.fill(call_.output + std::int64_t{token} * call_.row_bytes, call_.row_bytes, 0xff);
    });
  }

  Threads& threads_;
  const Step<Threads, CombineCall> step_;
  const CombineCall& call_;
  const Shape& shape_;
  const Iteration& iteration_;
};

}  // namespace crossdock::ep
