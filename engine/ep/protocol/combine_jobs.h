#pragma once

// Which rows the stages of a combine add up. A token's expert outputs are summed within each rank, then within each
// node if there are several, and last at the token's own rank.

#include "engine/ep/protocol/jobs.h"

namespace crossdock::ep {

template <class Threads>
struct SumJob : Job<Threads, CombineCall> {
  using Job<Threads, CombineCall>::step;
  /// Whether a single unweighted operand may be copied, instead of being added to zero.
  static constexpr bool kCopiesSingleOperand = false;
  /// Whether every operand is the caller's, and so is in this device's memory but hardly in its cache.
  static constexpr bool kReadsInput = false;

  CROSSDOCK_DEVICE bool per_expert_rows() const { return false; }
  CROSSDOCK_DEVICE bool is_packed(int /*source*/) const { return false; }

  /// A row of the caller's expert outputs.
  CROSSDOCK_DEVICE Row expert_output(int index) const {
    return {const_cast<char*>(step.call.input) + index * step.call.input_stride};
  }
  /// Where a rank that this one maps stages its sum for a token, or with `per_expert_rows` the row of its kth entry.
  /// `part` is the `staging_index` of the token's rank, or else `node_part`.
  CROSSDOCK_DEVICE Row staged_row(int rank, int part, int token, int k = 0) const {
    char* rows = step.message_from(rank, this->chunk).rows(0, this->chunk);
    const int index = token - this->first_token();
    return this->message_row(rows + part * step.shape.message_layout.window_stride,
                             step.call.per_expert_rows ? index * step.shape.top_k + k : index);
  }
  CROSSDOCK_DEVICE int part_of(int source) const {
    return step.shape.nodes == 1 ? source : step.state.peers[source].staging_index;
  }
  /// The part of a gateway's staging buffer that holds its node's sums for its own tokens.
  CROSSDOCK_DEVICE int node_part() const { return step.shape.ranks; }

  /// The token's first row in a message that has crossed, or will cross, between two nodes.
  CROSSDOCK_DEVICE Row packed_row(std::int64_t offset_in_relay, const PackingIndex& packing, int token) const {
    const int first = this->first_token();
    const int most = (token - first) * step.call.rows_per_token();
    return this->message_row(step.in_relay(offset_in_relay, this->chunk).rows(0, this->chunk),
                             packing.rows_between(first, token, step.call.per_expert_rows, most));
  }
  CROSSDOCK_DEVICE Row outbox_row(int source, int token) const {
    return packed_row(step.state.far[source].sums_out.outbox_at, step.handle.packing_from(source), token);
  }
  /// Whether an earlier entry of the token names the same expert, and so has the same row.
  CROSSDOCK_DEVICE bool repeats_expert(int source, int token, int k) const {
    const int expert = step.handle.entry(source, token, k).expert;
    bool found = false;
    CROSSDOCK_ROLLED
    for (int earlier = 0; earlier < k; ++earlier) found |= step.handle.entry(source, token, earlier).expert == expert;
    return found;
  }
};

/// Whether this rank's next stage reads the rank's own rows from the caller's tensor, which saves staging them. That is
/// `node_sum` at a gateway, which runs in the first half, and otherwise `final_sum`.
CROSSDOCK_DEVICE bool reads_own_outputs(const CombineCall& call) {
  return (!call.shape.expand || call.per_expert_rows) && (call.shape.is_gateway || call.single_phase);
}

/// Sums the outputs of this rank's experts for each token. Unless the rank is a gateway, the sums for far ranks go
/// straight to the outboxes.
template <class Threads>
struct RankSumJob : SumJob<Threads> {
  using SumJob<Threads>::step;
  static constexpr bool kCopiesSingleOperand = true;
  static constexpr bool kReadsInput = true;

  CROSSDOCK_DEVICE int tokens(int source) const {
    const bool is_read_here = (step.shape.is_gateway ? step.state.peers[source].gateway : source) == step.shape.rank;
    return is_read_here && reads_own_outputs(step.call) ? 0 : step.handle.tokens(source);
  }
  CROSSDOCK_DEVICE bool per_expert_rows() const { return step.call.per_expert_rows; }
  CROSSDOCK_DEVICE Row token_row(int source, int token) const {
    if (is_packed(source)) return this->outbox_row(source, token);
    return this->staged_row(step.shape.rank, this->part_of(source), token);
  }
  CROSSDOCK_DEVICE bool is_packed(int source) const { return !step.shape.is_gateway && step.is_far(source); }

  CROSSDOCK_DEVICE Operand operand(int source, int token, int k) const {
    const Entry found = step.handle.entry(source, token, k);
    if (!step.is_local(found.expert)) return {};
    // Without weights, a row counts once, however many entries name its expert.
    if (step.shape.expand && !step.call.weighted && !step.call.per_expert_rows &&
        this->repeats_expert(source, token, k))
      return {};
    return {step.shape.expand ? k : 0, this->expert_output(found.position), step.call.weighted ? found.weight : 1};
  }
};

/// At a gateway: adds up the sums of this node's ranks, for its own tokens and those of each source that it serves.
template <class Threads>
struct NodeSumJob : SumJob<Threads> {
  using SumJob<Threads>::step;

  CROSSDOCK_DEVICE int tokens(int source) const {
    return step.state.peers[source].gateway == step.shape.rank ? step.handle.tokens(source) : 0;
  }
  CROSSDOCK_DEVICE bool per_expert_rows() const { return step.call.per_expert_rows; }
  CROSSDOCK_DEVICE Row token_row(int source, int token) const {
    return is_packed(source) ? this->outbox_row(source, token) : this->staged_row(source, this->node_part(), token);
  }
  CROSSDOCK_DEVICE bool is_packed(int source) const { return source != step.shape.rank; }

  CROSSDOCK_DEVICE Operand operand(int source, int token, int k) const {
    const Entry found = step.handle.entry(source, token, k);
    if (found.expert < 0) return {};
    const int rank = step.shape.rank_of(found.expert);
    if (step.is_far(rank)) return {};
    const bool is_own = rank == step.shape.rank && reads_own_outputs(step.call);
    return {step.call.per_expert_rows ? k : rank,
            is_own ? this->expert_output(found.position) : this->staged_row(rank, source, token, k)};
  }
};

/// Adds up each of this rank's tokens from its biases, and then from the ranks' sums or the nodes' sums.
template <class Threads>
struct FinalSumJob : OwnTokens<SumJob<Threads>> {
  using SumJob<Threads>::step;
  static constexpr bool kZeroesEmptyRows = true;
  static constexpr bool kStagesRows = false;

  CROSSDOCK_DEVICE int entries() const { return step.shape.top_k + (step.call.biases[0] ? 2 : 0); }
  CROSSDOCK_DEVICE Row token_row(int /*source*/, int token) const { return this->row(step.call.output, token); }

  /// The biases follow the top-k entries, but have negative keys, so they are added first.
  CROSSDOCK_DEVICE Operand operand(int /*source*/, int token, int k) const {
    const Shape& shape = step.shape;
    const CombineCall& call = step.call;
    if (k >= shape.top_k) {
      const char* bias = k == shape.top_k ? call.biases[0] : call.biases[1];
      return bias ? Operand{k - entries(), this->row(bias, token)} : Operand{};
    }
    const Entry found = step.handle.entry(shape.rank, token, k);
    const int at = token * shape.top_k + k;
    if (found.expert < 0 || (call.experts && call.experts[at] < 0)) return {};
    if (call.per_expert_rows && !call.weights && this->repeats_expert(shape.rank, token, k)) return {};
    const int rank = shape.rank_of(found.expert);
    if (step.is_masked(rank)) return {};
    return {key(token, k, rank), source_row(token, k, rank, found.position), call.weights ? call.weights[at] : 1};
  }

  /// Who has summed that rank's experts for this one: its node if there are several, and otherwise the rank itself.
  CROSSDOCK_DEVICE int sender(int rank) const { return step.shape.nodes > 1 ? step.state.peers[rank].node : rank; }

  CROSSDOCK_DEVICE int key(int token, int k, int rank) const {
    if (step.call.per_expert_rows) return k;
    if (!step.call.order_by_last_entry) return sender(rank);
    CROSSDOCK_ROLLED
    for (int later = step.shape.top_k - 1; later > k; --later) {
      const int expert = step.handle.entry(step.shape.rank, token, later).expert;
      if (expert >= 0 && sender(step.shape.rank_of(expert)) == sender(rank)) return later;
    }
    return k;
  }

  CROSSDOCK_DEVICE Row source_row(int token, int k, int rank, int position) const {
    const Shape& shape = step.shape;
    const RankState& state = step.state;
    if (step.is_far(rank)) return inbox_row(token, k, rank);
    if (shape.is_gateway) return this->staged_row(shape.rank, this->node_part(), token, k);
    if (rank == shape.rank && reads_own_outputs(step.call)) return this->expert_output(position);
    if (const char* in_place = shape.expand ? nullptr : state.peer_rows[rank]) return this->row(in_place, position);
    return this->staged_row(rank, this->part_of(shape.rank), token, k);
  }

  CROSSDOCK_DEVICE Row inbox_row(int token, int k, int rank) const {
    const int node = sender(rank);
    const Row first =
        this->packed_row(step.state.far[rank].sums_in_at, step.handle.packing_to(node, step.call.tokens), token);
    int earlier_rows = 0;
    CROSSDOCK_ROLLED
    for (int earlier = 0; earlier < k && step.call.per_expert_rows; ++earlier) {
      const int expert = step.handle.entry(step.shape.rank, token, earlier).expert;
      earlier_rows += expert >= 0 && sender(step.shape.rank_of(expert)) == node ? 1 : 0;
    }
    return this->message_row(first.bytes, earlier_rows);
  }
};

}  // namespace crossdock::ep
