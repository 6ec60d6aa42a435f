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

  CROSSDOCK_DEVICE bool per_expert_rows() const { return false; }

  /// A row of the caller's expert outputs.
  CROSSDOCK_DEVICE Row expert_output(int index) const {
    return {const_cast<char*>(step.call.input) + index * step.call.input_stride};
  }
  /// Where a rank of this node stages its sum for a source's token, or with `per_expert_rows` that of the kth entry.
  CROSSDOCK_DEVICE Row rank_sum_row(int rank, int source, int token, int k = 0) const {
    return sum_row(step.buffer_of(rank), std::int64_t{source} * step.shape.max_tokens + token, k);
  }
  CROSSDOCK_DEVICE Row sum_row(const TokenMessage& message, std::int64_t token, int k = 0) const {
    return this->row(message, step.call.per_expert_rows ? token * step.shape.top_k + k : token);
  }
  CROSSDOCK_DEVICE TokenMessage outgoing_sums(int source) const {
    return {step.state.peers[source].outgoing_sums[step.buffer], step.shape};
  }
  /// Whether an earlier entry of the token names the same expert, and so has the same row.
  CROSSDOCK_DEVICE bool repeats_expert(int source, int token, int k) const {
    const int expert = step.handle.entry(source, token, k).expert;
    bool found = false;
    for (int earlier = 0; earlier < k; ++earlier) found |= step.handle.entry(source, token, earlier).expert == expert;
    return found;
  }
  /// Tells the proxy which of the token's rows exist, so that it sends only those.
  CROSSDOCK_DEVICE void set_row_mask(int source, int token, unsigned present) const {
    outgoing_sums(source).row_masks()[token] =
        static_cast<int>(step.call.per_expert_rows || present == 0 ? present : 1);
  }
};

/// Whether the final sum reads this rank's own rows from the caller's tensor, which saves staging them.
CROSSDOCK_DEVICE bool reads_own_outputs(const CombineCall& call) {
  return call.single_phase && (!call.shape.expand || call.per_expert_rows) && call.shape.nodes == 1;
}

/// Sums the outputs of this rank's experts for each token. A rank that is alone on its node stages the sum for the
/// proxy.
template <class Threads>
struct RankSumJob : SumJob<Threads> {
  using SumJob<Threads>::step;
  static constexpr bool kCopiesSingleOperand = true;

  CROSSDOCK_DEVICE int tokens(int source) const {
    return source == step.shape.rank && reads_own_outputs(step.call) ? 0 : step.handle.tokens(source);
  }
  CROSSDOCK_DEVICE bool per_expert_rows() const { return step.call.per_expert_rows; }
  CROSSDOCK_DEVICE Row token_row(int source, int token) const {
    return step.shape.alone_on_node ? this->sum_row(this->outgoing_sums(source), token)
                                    : this->rank_sum_row(step.shape.rank, source, token);
  }
  CROSSDOCK_DEVICE void on_token(int source, int token, unsigned present) const {
    if (step.shape.alone_on_node) this->set_row_mask(source, token, present);
  }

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

/// Adds up the sums of this node's ranks, for the tokens of each source whose gateway is this rank.
template <class Threads>
struct NodeSumJob : SumJob<Threads> {
  using SumJob<Threads>::step;

  CROSSDOCK_DEVICE int tokens(int source) const {
    return step.state.peers[source].outgoing_sums[0] ? step.handle.tokens(source) : 0;
  }
  CROSSDOCK_DEVICE bool per_expert_rows() const { return step.call.per_expert_rows; }
  CROSSDOCK_DEVICE Row token_row(int source, int token) const {
    return this->sum_row(this->outgoing_sums(source), token);
  }
  CROSSDOCK_DEVICE void on_token(int source, int token, unsigned present) const {
    this->set_row_mask(source, token, present);
  }

  CROSSDOCK_DEVICE Operand operand(int source, int token, int k) const {
    const int expert = step.handle.entry(source, token, k).expert;
    if (expert < 0) return {};
    const int rank = step.shape.rank_of(expert);
    if (!step.is_on_this_node(rank)) return {};
    return {step.call.per_expert_rows ? k : rank, this->rank_sum_row(rank, source, token, k)};
  }
};

/// Adds up each of this rank's tokens from its biases, and then from the ranks' sums or the nodes' sums.
template <class Threads>
struct FinalSumJob : OwnTokens<SumJob<Threads>> {
  using SumJob<Threads>::step;
  static constexpr bool kZeroesEmptyRows = true;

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
    for (int later = step.shape.top_k - 1; later > k; --later) {
      const int expert = step.handle.entry(step.shape.rank, token, later).expert;
      if (expert >= 0 && sender(step.shape.rank_of(expert)) == sender(rank)) return later;
    }
    return k;
  }

  CROSSDOCK_DEVICE Row source_row(int token, int k, int rank, int position) const {
    const Shape& shape = step.shape;
    const RankState& state = step.state;
    if (shape.nodes > 1)
      return this->sum_row({state.peers[state.peers[rank].sum_sender].incoming_sums[step.buffer], shape}, token, k);
    if (rank == shape.rank && reads_own_outputs(step.call)) return this->expert_output(position);
    if (const char* in_pool = state.peer_rows[rank]) return this->row(in_pool, position);
    return this->rank_sum_row(rank, shape.rank, token, k);
  }
};

}  // namespace crossdock::ep
