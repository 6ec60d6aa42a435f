#pragma once

// The iterations of a dispatch.

#include "engine/ep/protocol/dispatch_head.h"
#include "engine/ep/protocol/dispatch_jobs.h"

namespace crossdock::ep {

template <ThreadGroup Threads>
class Dispatch {
 public:
  CROSSDOCK_DEVICE Dispatch(Threads& threads, const DispatchCall& call, const Iteration& iteration)
      : threads_(threads), step_(call, iteration.begins), call_(call), shape_(call.shape), iteration_(iteration) {}

  CROSSDOCK_DEVICE void run() {
    const DispatchHead<Threads> head{threads_, step_};
    const bool had_failed = threads_.any(step_.has_failed_before(iteration_));
    if (!had_failed) {
      // Where it can, the first block makes the head while the other blocks copy rows.
      if (iteration_.begins && threads_.is_first_block()) head.write();
      if (iteration_.first) send();
      if (iteration_.middle) fetch();
      if (iteration_.last) gather();
    }
    if (iteration_.ends) return finish(had_failed);
    if (!threads_.is_last_block()) return;
    if (iteration_.begins) threads_.start_one([&](int) { step_.begin(); });
    if (iteration_.first || (iteration_.counts && call_.in_place)) announce_sent();
    if (iteration_.middle) announce_served(iteration_.middle);

    const bool awaits_counts = iteration_.counts && call_.in_place;
    if (const Chunk chunk = shape_.host_relay ? iteration_.next_middle : iteration_.next_last;
        chunk && shape_.is_gateway)
      await_inboxes(chunk);
    if (iteration_.next_last || awaits_counts)
      await_tokens(awaits_counts ? Chunk{0} : iteration_.next_last, awaits_counts);
    if (call_.in_place ? awaits_counts : iteration_.next_last.index == 0) head.read_all();
  }

 private:
  /// With a host relay, some blocks write to the host while the others read from it, since the bus does both at once.
  CROSSDOCK_DEVICE bool is_duplex() const {
    return shape_.host_relay && iteration_.first && (shape_.is_gateway ? iteration_.middle : iteration_.last);
  }

  /// Copies a chunk of this rank's tokens to where their receivers will find them.
  CROSSDOCK_DEVICE void send() {
    const Blocks blocks = iteration_.begins ? Blocks::all_but_first : (is_duplex() ? Blocks::lower_half : Blocks::all);
    threads_.copy_rows(SendJob<Threads>{{{{step_, iteration_.first}}}}, blocks);
    if (shape_.nodes > 1 && iteration_.first.index == 0) DispatchHead<Threads>{threads_, step_}.copy_to_outboxes();
  }

  /// Copies a chunk from the inboxes in host memory to the arena. So a token crosses the bus once for the whole node.
  CROSSDOCK_DEVICE void fetch() {
    const Chunk chunk = iteration_.middle;
    CROSSDOCK_ROLLED
    for (int source = 0; source < shape_.ranks; ++source) {
      if (!step_.serves(source)) continue;
      const std::int64_t at = shape_.message_layout.chunk_at(step_.handle.tokens(source), chunk);
      threads_.copy_bytes(step_.message_from(source, chunk).bytes() + at,
                          step_.in_relay(step_.state.far[source].tokens_in_at, chunk).bytes() + at,
                          step_.state.inbox_bytes[source], is_duplex() ? Blocks::upper_half : Blocks::all);
    }
  }

  /// Copies a chunk of the tokens that have arrived to the outputs. With the first, it fills in the handle too.
  CROSSDOCK_DEVICE void gather() {
    const GatherJob<Threads> job{{{step_, iteration_.last}}};
    if (iteration_.last.index == 0) {
      threads_.for_each_in_grid(shape_.ranks * shape_.max_tokens * shape_.top_k, [&](int index) {
        const int row = index / shape_.by_top_k;
        const int source = row / shape_.by_max_tokens;
        const int token = row - source * shape_.max_tokens;
        if (token < step_.handle.tokens(source)) job.record(source, token, index - row * shape_.top_k);
      });
      if (shape_.nodes > 1) record_packing();
      if (shape_.align > 1) zero_padding();
      if (!shape_.expand) clear_routing_from(call_.offsets[shape_.ranks]);
    }
    threads_.copy_rows(job, is_duplex() && !shape_.is_gateway ? Blocks::upper_half : Blocks::all);
  }

  CROSSDOCK_DEVICE void record_packing() {
    // A source has `words_for(max_tokens)` words at most, which is no more than four for each token.
    threads_.for_each_in_grid(shape_.ranks * shape_.max_tokens * 4, [&](int index) {
      const int source = index / 4 / shape_.by_max_tokens;
      const int word = index - source * shape_.max_tokens * 4;
      const PackingIndex packing = step_.handle.packing_from(source);
      if (packing.tokens > 0 && word < PackingIndex::words_for(packing.tokens) && step_.is_far(source))
        packing.words[word] = step_.message_from(source).packing(packing.tokens).words[word];
    });
  }

  CROSSDOCK_DEVICE void finish(bool had_failed) {
    if (!had_failed) {
      threads_.for_each_in_grid(1, [&](int) { step_.end(); });
      // A peer that has masked this rank may have overwritten its message while this rank was reading it.
      if (!shape_.mask_failures || !threads_.is_last_block()) return;
      threads_.for_each(1, [&](int) { step_.check_peer_failure(); });
      if (!threads_.any(step_.failed())) return;
      threads_.detach_from_grid();
    }
    fill_with_nan();
  }

  CROSSDOCK_DEVICE void announce_sent() {
    const Chunk chunk = iteration_.counts ? Chunk{0} : iteration_.first;
    threads_.start_each(shape_.ranks, [&](int rank) {
      const RankState& state = step_.state;
      Flags* flags = state.peers[rank].flags;
      if (step_.failed() || step_.is_masked(rank) || !step_.has_message(chunk, call_.tokens)) return;
      if (step_.is_served_by(rank)) {
        const PackingIndex packing = step_.handle.packing_to(state.peers[rank].node, call_.tokens);
        return step_.send_far(rank, state.far[rank].tokens_out, chunk, call_.tokens,
                              packed_rows(shape_, packing, chunk, false));
      }
      if (!flags) return;
      // A peer may be in an in-place dispatch although this rank is not, and then waits for the counts' flag.
      u64* counts_ready = &flags->counts_ready[step_.buffer_of(chunk)][shape_.rank];
      u64* ready = iteration_.counts ? counts_ready : &flags->ready[step_.flags_of(chunk) + shape_.rank];
      Threads::store(ready, step_.window_of(chunk), iteration_.begins && !iteration_.counts ? counts_ready : nullptr);
    });
    if (shape_.nodes > 1) Threads::wake_proxy();
  }

  /// Tells the ranks of this node that they can read the chunk of each source that this rank serves.
  CROSSDOCK_DEVICE void announce_served(Chunk chunk) {
    threads_.start_each(shape_.ranks, [&](int source) {
      if (!step_.failed() && is_coming(source, chunk)) announce_served(source, chunk);
    });
  }
  CROSSDOCK_DEVICE void announce_served(int source, Chunk chunk) const {
    const RankState& state = step_.state;
    const int ranks = state.node_size;
    device::release_fence();
    CROSSDOCK_ROLLED
    for (int index = 0; index < ranks; ++index)
      Threads::store_after_fence(&state.node_flags[index]->ready[step_.flags_of(chunk) + source],
                                 step_.window_of(chunk));
  }
  CROSSDOCK_DEVICE bool is_coming(int source, Chunk chunk) const {
    return step_.serves(source) && (chunk.index == 0 || step_.has_message(chunk, step_.handle.tokens(source)));
  }

  /// Waits for the chunk of each source that this rank serves.
  CROSSDOCK_DEVICE void await_inboxes(Chunk chunk) {
    RankState& state = step_.state;
    const auto all = [&](int source) {
      return Awaited{is_coming(source, chunk) ? &state.mailbox->arrived[step_.flags_of(chunk) + source] : nullptr,
                     source};
    };
    threads_.start_each(shape_.ranks, [&](int source) {
      state.inbox_bytes[source] = 0;
      if (step_.failed() || !all(source).flag) return;
      const TokenMessage message = step_.in_relay(state.far[source].tokens_in_at, chunk);
      if (!step_.await_message(source, chunk, message, all)) return;
      if (chunk.index == 0) step_.handle.tokens(source) = checked_tokens(shape_, message.header());
      if (!shape_.host_relay) return announce_served(source, chunk);
      const MessageLayout& layout = shape_.message_layout;
      const int tokens = step_.handle.tokens(source);
      const std::int64_t most = layout.rows_at(tokens, chunk) - layout.chunk_at(tokens, chunk) +
                                std::int64_t{shape_.tokens_in(chunk, tokens)} * layout.row_stride;
      const std::int64_t nbytes = message.header_of(tokens, chunk).nbytes;
      state.inbox_bytes[source] = nbytes >= 0 && nbytes < most ? nbytes & -16 : most;
    });
  }

  /// Waits until the chunk of every rank can be read, or only its head. A gateway answers for the ranks that it serves.
  CROSSDOCK_DEVICE void await_tokens(Chunk chunk, bool only_counts) {
    const auto all = [&](int source) -> Awaited {
      const PeerView& peer = step_.state.peers[source];
      if (chunk.index > 0 && !step_.has_message(chunk, step_.handle.tokens(source))) return {};
      if (only_counts) return {&step_.self().flags->counts_ready[step_.buffer_of(chunk)][source], source};
      return {peer.tokens_flag + step_.flags_of(chunk), shape_.is_gateway ? peer.gateway : source};
    };
    threads_.start_each(shape_.ranks, [&](int source) {
      const TokenMessage message = step_.message_from(source);
      if (!step_.failed() && all(source).flag) step_.await_message(source, chunk, message, all);
    });
  }

  CROSSDOCK_DEVICE void fill_rows(std::int64_t first, std::int64_t count, int value) {
    threads_.fill(call_.outputs.rows + first * call_.row_bytes, count * call_.row_bytes, value);
    if (call_.scale_bytes > 0)
      threads_.fill(call_.outputs.scales + first * call_.scale_bytes, count * call_.scale_bytes, value);
  }

  CROSSDOCK_DEVICE void zero_padding() {
    threads_.for_each_by_warp(shape_.local_bins(), [&](int bin) {
      const int end = call_.offsets[bin] + call_.counts[bin];
      fill_rows(end, call_.offsets[bin + 1] - end, 0);
    });
  }

  /// Gives the unused rows an id of -1 and a weight of 0, so that the caller may safely index with every row.
  CROSSDOCK_DEVICE void clear_routing_from(int first_row) {
    threads_.for_each_in_grid((call_.rows - first_row) * shape_.top_k, [&](int index) {
      call_.outputs.experts[first_row * shape_.top_k + index] = -1;
      call_.outputs.weights[first_row * shape_.top_k + index] = 0;
    });
  }

  /// Marks the outputs of a failed call. Bytes of all ones are NaN in every format.
  CROSSDOCK_DEVICE void fill_with_nan() {
    threads_.for_each_by_warp(call_.rows, [&](int row) { fill_rows(row, 1, 0xff); });
    if (!shape_.expand) clear_routing_from(0);
    threads_.for_each(shape_.local_experts, [&](int expert) { call_.counts[expert] = 0; });
    threads_.for_each((shape_.expand ? shape_.local_experts : shape_.ranks) + 1,
                      [&](int index) { call_.offsets[index] = 0; });
  }

  Threads& threads_;
  const Step<Threads, DispatchCall> step_;
  const DispatchCall& call_;
  const Shape& shape_;
  const Iteration& iteration_;
};

}  // namespace crossdock::ep
