#pragma once

// Which rows the stages of a dispatch copy.

#include "engine/ep/protocol/jobs.h"

namespace crossdock::ep {

template <class Threads>
struct CopyJob : Job<Threads, DispatchCall> {
  /// Whether the token's row is quantized to FP8 on its way to the operands.
  CROSSDOCK_DEVICE bool quantizes() const { return false; }
  /// The words from one of an operand's scales to the next.
  CROSSDOCK_DEVICE int scale_stride() const { return 1; }

  /// The token's row in a message that has crossed, or will cross, to another node.
  CROSSDOCK_DEVICE Row packed_row(const TokenMessage& message, const PackingIndex& packing, int token) const {
    const int first = this->first_token();
    return this->message_row(message.rows(packing.tokens, this->chunk),
                             packing.rows_between(first, token, false, token - first));
  }
  /// The token's row in the staging buffer of its rank, which has dispatched that many tokens.
  CROSSDOCK_DEVICE Row staged_row(int rank, int tokens, int token) const {
    return this->message_row(this->step.message_from(rank, this->chunk).rows(tokens, this->chunk),
                             token - this->first_token());
  }
};

/// Copies each of this rank's tokens to its final row on the ranks that receive in place, to the staging buffer for the
/// other ranks that map it, and to the outbox of each far node that needs it.
template <class Threads>
struct SendJob : OwnTokens<CopyJob<Threads>> {
  using CopyJob<Threads>::step;

  CROSSDOCK_DEVICE bool quantizes() const { return step.call.quantizes(); }
  CROSSDOCK_DEVICE bool has_one_operand() const { return !step.call.counts_first(); }
  CROSSDOCK_DEVICE int entries() const { return has_one_operand() ? 1 : step.shape.top_k; }
  CROSSDOCK_DEVICE Row token_row(int /*source*/, int token) const {
    const DispatchCall& call = step.call;
    if (!quantizes()) return this->row(call.input, token, const_cast<char*>(call.input_scales));
    return {const_cast<char*>(call.input) + std::int64_t{token} * call.width * bytes_of(call.element)};
  }

  /// Key 0 stands for the staging buffer, and later keys for ranks or nodes, so a token crosses to each place only
  /// once. The receiver copies it for any further experts. On its own rank, the token goes straight to each expert's
  /// row.
  CROSSDOCK_DEVICE Operand operand(int /*source*/, int token, int k) const {
    const Shape& shape = step.shape;
    const RankState& state = step.state;
    const Operand staged{0, this->staged_row(shape.rank, step.call.tokens, token)};
    if (!step.call.counts_first()) return staged;
    const Entry entry = step.message_from(shape.rank).entries()[token * shape.top_k + k];
    if (entry.expert < 0) return {};
    const int rank = shape.rank_of(entry.expert);
    if (step.call.in_place && state.peer_rows[rank]) {
      const int index = state.first_rows[shape.bin_of(entry.expert)] + entry.position;
      const int key = rank == shape.rank && shape.expand ? 1 + kMaxRanks + k : 1 + rank;
      return {key, this->row(state.peer_rows[rank], index, state.peer_scales[rank])};
    }
    if (!step.is_far(rank)) return staged;
    const int node = state.peers[rank].node;
    return {1 + node, this->packed_row(step.in_relay(state.far[rank].tokens_out.outbox_at, this->chunk),
                                       step.handle.packing_to(node, step.call.tokens), token)};
  }
};

/// Copies each token that has arrived to each of its rows on this rank.
template <class Threads>
struct GatherJob : CopyJob<Threads> {
  using CopyJob<Threads>::step;
  static constexpr bool kStagesRows = false;

  /// A source's entry, with its position turned into the index of the received row. The entry comes from a peer, so
  /// one whose expert or row is out of range is dropped.
  ///
  /// The source may reuse the head of its message once this rank has gathered the first chunk. So later chunks take
  /// what that stage has recorded in the handle.
  CROSSDOCK_DEVICE Entry entry(int source, int token, int k) const {
    const Shape& shape = step.shape;
    if (this->chunk.index > 0) return step.handle.entry(source, token, k);
    Entry found = step.message_from(source).entries()[token * shape.top_k + k];
    if (found.expert < 0 || found.expert >= shape.experts) found.expert = -1;
    if (!step.is_local(found.expert)) return found;
    const std::int64_t index = std::int64_t{found.position} +
                               step.handle.first_row(shape.expand ? found.expert - step.first_expert() : 0, source);
    if (index < 0 || index >= step.call.rows) found.expert = -1;
    found.position = static_cast<int>(index);
    return found;
  }

  /// The weight of the expert's row: the sum, in top-k order, of the token's entries that name the expert.
  CROSSDOCK_DEVICE float row_weight(int source, int token, int expert) const {
    const Entry* entries = step.message_from(source).entries() + token * step.shape.top_k;
    float sum = -0.0F;  // Adding to -0 changes no bit of a single weight.
    CROSSDOCK_ROLLED
    for (int k = 0; k < step.shape.top_k; ++k) {
      if (const Entry found = entries[k]; found.expert == expert) sum += found.weight;
    }
    return sum;
  }

  /// The row of the token's first expert on this rank, or -1.
  CROSSDOCK_DEVICE int first_row(int source, int token) const {
    CROSSDOCK_ROLLED
    for (int k = 0; k < step.shape.top_k; ++k) {
      if (const Entry found = entry(source, token, k); step.is_local(found.expert)) return found.position;
    }
    return -1;
  }
  CROSSDOCK_DEVICE int scale_stride() const { return step.call.scale_stride; }
  CROSSDOCK_DEVICE Row final_row(int index) const {
    const DispatchCall& call = step.call;
    Row found = this->row(call.outputs.rows, index, call.outputs.scales);
    if (call.scale_stride > 1)
      found.scales -= std::int64_t{index - index / call.by_scale_stride * call.scale_stride} * (call.scale_bytes - 4);
    return found;
  }

  CROSSDOCK_DEVICE Row token_row(int source, int token) const {
    if (is_in_place(source)) return final_row(first_row(source, token));
    const int sent = step.handle.tokens(source);
    if (!step.is_far(source)) return this->staged_row(source, sent, token);
    const TokenMessage message = step.message_from(source, this->chunk);
    return this->packed_row(message, this->chunk.index > 0 ? step.handle.packing_from(source) : message.packing(sent),
                            token);
  }
  CROSSDOCK_DEVICE bool is_in_place(int source) const {
    return step.call.in_place && step.handle.stored_in_place(source) != 0;
  }

  /// A source that has stored its tokens in place leaves only the rows of each token's further experts to be copied.
  CROSSDOCK_DEVICE int tokens(int source) const {
    const bool complete = is_in_place(source) && (source == step.shape.rank || !step.shape.expand);
    return complete ? 0 : step.handle.tokens(source);
  }

  CROSSDOCK_DEVICE Operand operand(int source, int token, int k) const {
    const Entry found = entry(source, token, k);
    if (!step.is_local(found.expert)) return {};
    if (is_in_place(source) && found.position == first_row(source, token)) return {};
    return {step.shape.expand ? k : 0, final_row(found.position)};
  }

  /// Records an entry in the handle, and fills in the id, weight and source token beside its row.
  CROSSDOCK_DEVICE void record(int source, int token, int k) const {
    const Entry found = step.handle.entry(source, token, k) = entry(source, token, k);
    const bool local = step.is_local(found.expert);
    if (local && step.call.outputs.source_tokens) step.call.outputs.source_tokens[found.position] = token;
    if (step.shape.expand) {
      if (local && step.call.outputs.weights)
        step.call.outputs.weights[found.position] = row_weight(source, token, found.expert);
      return;
    }
    const int index = local ? found.position : first_row(source, token);
    if (index < 0) return;
    const std::int64_t at = std::int64_t{index} * step.shape.top_k + k;
    const bool ours = step.is_local(found.label);
    step.call.outputs.experts[at] = ours ? found.label - step.first_expert() : -1;
    step.call.outputs.weights[at] = ours || step.call.keep_remote_weights ? found.weight : 0;
  }
};

}  // namespace crossdock::ep
