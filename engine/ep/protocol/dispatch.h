#pragma once

// The stages of a dispatch.
//
// An in-place dispatch runs `count`, `send` and `gather`. Any other runs `send`, `await_tokens` and `gather`; if it is
// single-phase, the last block of `send` does the work of `await_tokens`.

#include "engine/ep/protocol/dispatch_jobs.h"

namespace crossdock::ep {

template <ThreadGroup Threads>
class Dispatch {
 public:
  CROSSDOCK_DEVICE Dispatch(Threads& threads, const DispatchCall& call, DispatchStage stage)
      : threads_(threads),
        step_(call, stage == (call.in_place ? DispatchStage::count : DispatchStage::send)),
        call_(call),
        shape_(call.shape) {}

  /// Exchanges counts with every rank, from which this rank learns the final row of each of its tokens. One block runs
  /// this stage.
  CROSSDOCK_DEVICE void count() {
    if (!threads_.any(step_.failed())) write_metadata();
    threads_.for_each(1, [&](int) { step_.begin(); });
    raise_flags(true, false);
    await_all(true);
    if (!threads_.any(step_.failed())) locate_peer_rows();
    assign_rows();
  }

  /// Copies this rank's tokens to where their receivers will find them, and then raises the ready flags.
  CROSSDOCK_DEVICE void send() {
    if (!threads_.any(step_.failed())) {
      // The first block writes the entries and counts while the other blocks copy rows.
      if (!call_.in_place && threads_.is_first_block()) write_metadata();
      threads_.copy_rows(SendJob<Threads>{{{{step_}}}}, !call_.in_place);
    }
    if (!threads_.is_last_block()) return;
    if (!call_.in_place) threads_.for_each(1, [&](int) { step_.begin(); });
    raise_flags(!call_.in_place, true);
    if (call_.in_place) {
      await_all(false);
    } else if (call_.single_phase) {
      await_tokens();
    }
  }

  /// Waits for every rank's message, and works out where its rows go. One block runs this stage.
  CROSSDOCK_DEVICE void await_tokens() {
    await_all(false);
    assign_rows();
  }

  /// Copies the tokens that have arrived to the outputs, and fills in the handle.
  CROSSDOCK_DEVICE void gather() {
    if (threads_.any(step_.failed())) return fill_with_nan();
    const GatherJob<Threads> job{{{step_}}};
    threads_.copy_rows(job, false);
    const int entries = shape_.max_tokens * shape_.top_k;
    threads_.for_each_in_grid(shape_.ranks * entries, [&](int index) {
      if (index == 0) step_.end();
      const int token = index % entries / shape_.top_k;
      if (token < step_.handle.tokens(index / entries)) job.record(index / entries, token, index % shape_.top_k);
    });
    if (shape_.align > 1) zero_padding();
    if (!shape_.expand) clear_routing_from(call_.offsets[shape_.ranks]);
    // A peer that has masked this rank may have overwritten its message while this rank was reading it.
    if (!shape_.mask_failures || !threads_.is_last_block()) return;
    threads_.for_each(1, [&](int) { step_.check_peer_failure(); });
    threads_.detach_from_grid();
    if (threads_.any(step_.failed())) fill_with_nan();
  }

 private:
  using Cause = Failure::Cause;

  /// Writes all but the rows of the message for this node, and of the one for other nodes if that is separate.
  CROSSDOCK_DEVICE void write_metadata() {
    const TokenMessage intranode = step_.message_from(shape_.rank);
    const TokenMessage internode(step_.state.internode_messages[step_.buffer], shape_);
    threads_.count_entries(step_, intranode);
    threads_.for_each(1, [&](int) { intranode.header() = step_.header(call_.tokens); });
    if (shape_.nodes == 1 || internode.rows() == intranode.rows()) return;
    threads_.for_each(shape_.expert_counts_at() + shape_.experts,
                      [&](int index) { internode.counts()[index] = intranode.counts()[index]; });
    threads_.for_each(call_.tokens * shape_.top_k,
                      [&](int index) { internode.entries()[index] = intranode.entries()[index]; });
    threads_.for_each(1, [&](int) { internode.header() = intranode.header(); });
  }

  CROSSDOCK_DEVICE void raise_flags(bool counts_ready, bool ready) {
    threads_.for_each(shape_.ranks, [&](int rank) {
      if (step_.failed()) return;
      if (shape_.nodes > 1 && rank == shape_.rank) step_.command_proxy();
      Flags* flags = step_.state.peers[rank].flags;
      if (!flags || step_.is_masked(rank)) return;
      u64* counts_flag = counts_ready ? &flags->counts_ready[step_.buffer][shape_.rank] : nullptr;
      ready ? Threads::store(&flags->ready[step_.buffer][shape_.rank], step_.number + 1, counts_flag)
            : Threads::store(counts_flag, step_.number + 1);
    });
  }

  CROSSDOCK_DEVICE void await_all(bool only_counts) {
    const auto flag_of = [&](int source) {
      return only_counts ? &step_.self().flags->counts_ready[0][source] : step_.state.peers[source].message_flag;
    };
    threads_.for_each(shape_.ranks, [&](int source) {
      if (!step_.failed()) step_.await_message(source, flag_of, step_.message_from(source));
    });
  }

  /// A count from a peer may be anything, so one that could make a sum overflow is taken as 0.
  CROSSDOCK_DEVICE int count_of(int source, int index) const {
    if (step_.is_masked(source)) return 0;
    const int count = step_.message_from(source).counts()[index];
    return count >= 0 && count <= shape_.max_tokens * shape_.top_k ? count : 0;
  }

  /// Works out where this rank's tokens start in every bin of every rank, and which ranks have offered enough of their
  /// pool to receive in place. Every rank reaches the same answer, since all have the same counts.
  CROSSDOCK_DEVICE void locate_peer_rows() {
    RankState& state = step_.state;
    int* starts = threads_.scratch();
    threads_.for_each(shape_.bins(), [&](int bin) {
      int total = 0;
      for (int source = 0; source < shape_.ranks; ++source) {
        if (source == shape_.rank) state.first_rows[bin] = total;
        total += count_of(source, bin);
      }
      starts[bin] = static_cast<int>(round_up(total, shape_.align));
    });
    threads_.exclusive_scan(starts, shape_.bins());
    const int bins = shape_.local_bins();
    threads_.for_each(shape_.bins(), [&](int bin) { state.first_rows[bin] += starts[bin] - starts[bin - bin % bins]; });
    threads_.for_each(shape_.ranks, [&](int rank) {
      const MessageHeader& theirs = step_.message_from(rank).header();
      const std::int64_t rows = starts[(rank + 1) * bins] - starts[rank * bins];
      const std::int64_t scales = scales_offset(rows, call_.row_bytes);
      const bool fits = theirs.in_place != 0 && scales + rows * call_.scale_bytes <= theirs.pool_bytes;
      state.peer_rows[rank] = fits ? state.peers[rank].arena + theirs.pool_offset : nullptr;
      state.peer_scales[rank] = fits ? state.peer_rows[rank] + scales : nullptr;
    });
  }

  /// Works out where each source's rows start in each of this rank's bins, and reports the counts and offsets.
  CROSSDOCK_DEVICE void assign_rows() {
    const int ranks = shape_.ranks;
    const int bins = shape_.local_bins();
    const bool failed = threads_.any(step_.failed());
    int* counts = threads_.scratch();
    int* starts = counts + bins * ranks;
    threads_.for_each(bins * ranks, [&](int index) {
      const int source = index % ranks;
      counts[index] = failed ? 0 : count_of(source, shape_.rank * bins + index / ranks);
      if (index >= ranks) return;
      const bool absent = failed || step_.is_masked(source);
      if (call_.exact && !absent && step_.message_from(source).header().overflows != 0)
        step_.state.mailbox->overflows[call_.slot] = 1;
      const int tokens = absent ? 0 : step_.message_from(source).header().tokens;
      step_.handle.tokens(source) = tokens >= 0 && tokens <= shape_.max_tokens ? tokens : 0;
      step_.handle.stored_in_place(source) = !absent && call_.in_place && step_.state.peer_rows[shape_.rank] &&
                                             step_.message_from(source).header().in_place != 0;
    });
    threads_.for_each(bins, [&](int bin) {
      int total = 0;
      for (int source = 0; source < ranks; ++source) {
        const int count = counts[bin * ranks + source];
        counts[bin * ranks + source] = total;
        if (call_.source_ranges) call_.source_ranges[bin * ranks + source] = std::int64_t{total} << 32 | count;
        total += count;
      }
      starts[bin] = shape_.slab_rows != 0 ? shape_.slab_rows : static_cast<int>(round_up(total, shape_.align));
      if (total > starts[bin]) step_.fail(Cause::too_many_rows, shape_.rank);
      if (shape_.expand) report_count(bin, total);
    });
    threads_.exclusive_scan(starts, bins);
    const int rows = starts[bins];
    threads_.for_each(bins * ranks, [&](int index) {
      const int bin = index / ranks;
      step_.handle.first_row(bin, index % ranks) = starts[bin] + counts[index];
      if (!shape_.expand || index % ranks == 0)
        call_.offsets[shape_.expand ? bin : index] = starts[bin] + counts[index];
      if (index > 0) return;
      call_.offsets[shape_.expand ? bins : ranks] = rows;
      step_.handle.step() = static_cast<int>(step_.number & 0x7fffffff);
      if (rows > call_.rows) step_.fail(Cause::too_many_rows, shape_.rank);
      if (call_.exact && !failed) step_.state.mailbox->rows[call_.slot] = static_cast<u64>(rows);
    });
    if (shape_.expand) return;
    threads_.for_each(shape_.local_experts, [&](int expert) {
      int total = 0;
      for (int source = 0; source < ranks && !failed; ++source) {
        total += count_of(source, shape_.expert_counts_at() + shape_.rank * shape_.local_experts + expert);
      }
      report_count(expert, total);
    });
  }

  CROSSDOCK_DEVICE void report_count(int expert, int count) {
    call_.counts[expert] = count;
    if (call_.exact) step_.state.mailbox->counts[call_.slot][expert] = count;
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
};

}  // namespace crossdock::ep
