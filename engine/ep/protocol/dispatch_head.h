#pragma once

// The head of a dispatch's message: how a rank makes its own, and how it works out from everyone's where rows go.

#include "engine/ep/protocol/step.h"

namespace crossdock::ep {

/// A peer's number of tokens may be anything, so one that is out of range is taken as 0.
CROSSDOCK_DEVICE int checked_tokens(const Shape& shape, const MessageHeader& header) {
  const int tokens = header.tokens;
  return tokens >= 0 && tokens <= shape.max_tokens ? tokens : 0;
}

template <ThreadGroup Threads>
struct DispatchHead {
  using Cause = Failure::Cause;

  /// Writes the head in the staging buffer, and numbers the rows for each far node. One block runs this.
  CROSSDOCK_DEVICE void write() const {
    const TokenMessage message = step.message_from(shape.rank);
    threads.start_one([&](int) { message.header() = step.header(); });
    threads.count_entries(step, message);
    if (shape.nodes == 1) return;
    threads.for_each(shape.nodes * (call.tokens + 1), [&](int index) {
      const int node = index / (call.tokens + 1);
      const int token = index % (call.tokens + 1);
      int entries = 0;
      CROSSDOCK_ROLLED
      for (int k = 0; k < shape.top_k && token < call.tokens; ++k) {
        const int expert = message.entries()[token * shape.top_k + k].expert;
        entries += expert >= 0 && step.state.peers[shape.rank_of(expert)].node == node ? 1 : 0;
      }
      int* words = step.handle.packing_to(node, call.tokens).words;
      words[token] = entries > 0 ? 1 : 0;
      words[call.tokens + 1 + token] = entries;
    });
    threads.exclusive_scan(step.handle.packing_to(0, call.tokens).words,
                           shape.nodes * PackingIndex::words_for(call.tokens));
  }

  /// Gives each far node's outbox the counts, the entries and that node's PackingIndex. All blocks run this.
  CROSSDOCK_DEVICE void copy_to_outboxes() const {
    const TokenMessage staged = step.message_from(shape.rank);
    const auto shared_words = static_cast<int>(staged.packing(call.tokens).words - staged.counts());
    CROSSDOCK_ROLLED
    for (int rank = 0; rank < shape.ranks; ++rank) {
      if (!step.is_served_by(rank)) continue;
      int* words = step.in_relay(step.state.far[rank].tokens_out.outbox_at, {0}).counts();
      const int* packing = step.handle.packing_to(step.state.peers[rank].node, call.tokens).words;
      threads.for_each_in_grid(shared_words + PackingIndex::words_for(call.tokens), [&](int index) {
        words[index] = index < shared_words ? staged.counts()[index] : packing[index - shared_words];
      });
    }
  }

  /// Once every rank's head has come: works out where the rows go. One block runs this.
  CROSSDOCK_DEVICE void read_all() const {
    const bool failed = threads.any(step.failed());
    Threads::let_next_iteration_start();
    if (call.in_place && !failed) locate_peer_rows();
    assign_rows(failed);
  }

  /// A count from a peer may be anything, so one that could make a sum overflow is taken as 0.
  CROSSDOCK_DEVICE int count_of(int source, int index) const {
    if (step.is_masked(source)) return 0;
    const int count = step.message_from(source).counts()[index];
    return count >= 0 && count <= shape.max_tokens * shape.top_k ? count : 0;
  }

  /// Works out where this rank's tokens start in every bin of every rank, and which ranks have offered enough of their
  /// pool to receive in place. Every rank reaches the same answer, since all have the same counts.
  CROSSDOCK_DEVICE void locate_peer_rows() const {
    RankState& state = step.state;
    int* starts = threads.scratch();
    threads.for_each(shape.bins(), [&](int bin) {
      int total = 0;
      CROSSDOCK_ROLLED
      for (int source = 0; source < shape.ranks; ++source) {
        if (source == shape.rank) state.first_rows[bin] = total;
        total += count_of(source, bin);
      }
      starts[bin] = static_cast<int>(round_up(total, shape.align));
    });
    threads.exclusive_scan(starts, shape.bins());
    const int bins = shape.local_bins();
    threads.for_each(shape.bins(), [&](int bin) { state.first_rows[bin] += starts[bin] - starts[bin - bin % bins]; });
    threads.for_each(shape.ranks, [&](int rank) {
      const MessageHeader& theirs = step.message_from(rank).header();
      const std::int64_t rows = starts[(rank + 1) * bins] - starts[rank * bins];
      const std::int64_t scales = scales_offset(rows, call.row_bytes);
      const bool fits = theirs.in_place != 0 && scales + rows * call.scale_bytes <= theirs.pool_bytes;
      state.peer_rows[rank] = fits ? state.peers[rank].arena + theirs.offset : nullptr;
      state.peer_scales[rank] = fits ? state.peer_rows[rank] + scales : nullptr;
    });
  }

  /// Works out where each source's rows start in each of this rank's bins, and reports the counts and offsets.
  CROSSDOCK_DEVICE void assign_rows(bool failed) const {
    const int ranks = shape.ranks;
    const int bins = shape.local_bins();
    int* before = threads.scratch();  // For each bin and source: the rows that come earlier, without any padding.
    int* padded = before + bins * ranks + 1;
    int* tokens = padded + bins + 1;
    threads.for_each(bins * ranks, [&](int index) {
      const int bin = index / shape.by_ranks;
      const int source = index - bin * ranks;
      const bool absent = failed || step.is_masked(source);
      const int count = absent ? 0 : count_of(source, shape.rank * bins + bin);
      if (bin == 0) tokens[source] = record_source(source, absent);
      before[index] = count;
    });
    threads.start_one([&](int) { record_step(tokens, failed); });
    threads.exclusive_scan(before, bins * ranks);
    const auto total_of = [&](int bin) { return before[(bin + 1) * ranks] - before[bin * ranks]; };
    if (shape.align > 1) {
      threads.for_each(bins, [&](int bin) {
        const int total = total_of(bin);
        padded[bin] = add_saturating(total, (shape.align - total % shape.align) % shape.align);
      });
      threads.exclusive_scan(padded, bins);
    }
    const auto start_of = [&](int bin) {
      return shape.slab_rows != 0 ? bin * shape.slab_rows : (shape.align > 1 ? padded[bin] : before[bin * ranks]);
    };
    threads.start_each(bins * ranks, [&](int index) {
      const int bin = index / shape.by_ranks;
      const int source = index - bin * ranks;
      const int within_bin = before[index] - before[bin * ranks];
      const int first_row = add_saturating(start_of(bin), within_bin);
      step.handle.first_row(bin, source) = first_row;
      if (call.source_ranges)
        call.source_ranges[index] = std::int64_t{within_bin} << 32 | (before[index + 1] - before[index]);
      if (!shape.expand || source == 0) call.offsets[shape.expand ? bin : source] = first_row;
      if (!shape.expand || source > 0) return;
      report_count(bin, total_of(bin));
      if (shape.slab_rows != 0 && total_of(bin) > shape.slab_rows) step.fail(Cause::too_many_rows, shape.rank);
    });
    threads.start_one([&](int) {
      const int rows = start_of(bins);
      call.offsets[shape.expand ? bins : ranks] = rows;
      if (rows > call.rows) step.fail(Cause::too_many_rows, shape.rank);
      if (call.exact && !failed) step.state.mailbox->rows[call.slot] = static_cast<u64>(rows);
    });
    if (shape.expand) return;
    threads.start_each(shape.local_experts, [&](int expert) {
      int total = 0;
      CROSSDOCK_ROLLED
      for (int source = 0; source < ranks && !failed; ++source)
        total += count_of(source, shape.expert_counts_at() + shape.rank * shape.local_experts + expert);
      report_count(expert, total);
    });
  }

  /// Notes in the handle how a source has sent its tokens, and returns how many.
  CROSSDOCK_DEVICE int record_source(int source, bool absent) const {
    const MessageHeader& header = step.message_from(source).header();
    const int tokens = absent ? 0 : checked_tokens(shape, header);
    if (call.exact && !absent && header.overflows != 0) step.state.mailbox->overflows[call.slot] = 1;
    step.handle.stored_in_place(source) =
        !absent && call.in_place && step.state.peer_rows[shape.rank] && header.in_place != 0;
    return step.handle.tokens(source) = tokens;
  }

  CROSSDOCK_DEVICE void record_step(const int* tokens, bool failed) const {
    int most = 0;
    CROSSDOCK_ROLLED
    for (int source = 0; source < shape.ranks; ++source) most = tokens[source] > most ? tokens[source] : most;
    step.handle.step() = static_cast<int>(step.number & 0x7fffffff);
    step.handle.most_tokens() = most;
    if (call.exact && !failed) step.state.mailbox->most_tokens[call.slot] = static_cast<u64>(most);
  }

  CROSSDOCK_DEVICE void report_count(int expert, int count) const {
    call.counts[expert] = count;
    if (call.exact) step.state.mailbox->counts[call.slot][expert] = count;
  }

  Threads& threads;
  const Step<Threads, DispatchCall>& step;
  const DispatchCall& call = step.call;
  const Shape& shape = step.shape;
};

}  // namespace crossdock::ep
