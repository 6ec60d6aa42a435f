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
};

/// Copies each of this rank's tokens to its final row on the ranks that receive in place, and into this rank's messages
/// for all other ranks.
template <class Threads>
struct SendJob : OwnTokens<CopyJob<Threads>> {
  using CopyJob<Threads>::step;

  CROSSDOCK_DEVICE bool quantizes() const { return step.call.quantizes(); }
  CROSSDOCK_DEVICE Row token_row(int /*source*/, int token) const {
    const DispatchCall& call = step.call;
    if (!quantizes()) return this->row(call.input, token, const_cast<char*>(call.input_scales));
    return {const_cast<char*>(call.input) + std::int64_t{token} * call.width * bytes_of(call.element)};
  }

  /// Keys 0 and 1 stand for the two messages, and later keys for ranks, so a token crosses to each place only once.
  /// The receiver copies it for any further experts. On its own rank, the token goes straight to each expert's row.
  CROSSDOCK_DEVICE Operand operand(int /*source*/, int token, int k) const {
    const Shape& shape = step.shape;
    const RankState& state = step.state;
    const std::int64_t wanted = step.call.experts[token * shape.top_k + k];
    if (wanted < 0 || wanted >= shape.experts) return {};
    const auto expert = static_cast<int>(wanted);
    const int rank = shape.rank_of(expert);
    const TokenMessage intranode = step.message_from(shape.rank);
    if (step.call.in_place && state.peer_rows[rank]) {
      const int index = state.first_rows[shape.bin_of(expert)] + intranode.entries()[token * shape.top_k + k].position;
      const int key = rank == shape.rank && shape.expand ? 2 + kMaxRanks + k : 2 + rank;
      return {key, this->row(state.peer_rows[rank], index, state.peer_scales[rank])};
    }
    const TokenMessage internode(state.internode_messages[step.buffer], shape);
    if (step.is_on_this_node(rank) || internode.rows() == intranode.rows()) return {0, this->row(intranode, token)};
    return {1, this->row(internode, token)};
  }
};

/// Copies each token that has arrived to each of its rows on this rank.
template <class Threads>
struct GatherJob : CopyJob<Threads> {
  using CopyJob<Threads>::step;

  /// A source's entry, with its position turned into the index of the received row. The entry comes from a peer, so
  /// one whose expert or row is out of range is dropped.
  CROSSDOCK_DEVICE Entry entry(int source, int token, int k) const {
    const Shape& shape = step.shape;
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
    for (int k = 0; k < step.shape.top_k; ++k) {
      if (const Entry found = entries[k]; found.expert == expert) sum += found.weight;
    }
    return sum;
  }

  /// The row of the token's first expert on this rank, or -1.
  CROSSDOCK_DEVICE int first_row(int source, int token) const {
    for (int k = 0; k < step.shape.top_k; ++k) {
      if (const Entry found = entry(source, token, k); step.is_local(found.expert)) return found.position;
    }
    return -1;
  }
  CROSSDOCK_DEVICE int scale_stride() const { return step.call.scale_stride; }
  CROSSDOCK_DEVICE Row final_row(int index) const {
    const DispatchCall& call = step.call;
    Row found = this->row(call.outputs.rows, index, call.outputs.scales);
    if (call.scale_stride > 1) found.scales -= std::int64_t{index % call.scale_stride} * (call.scale_bytes - 4);
    return found;
  }

  CROSSDOCK_DEVICE Row token_row(int source, int token) const {
    if (step.handle.stored_in_place(source) == 0) return this->row(step.message_from(source), token);
    return final_row(first_row(source, token));
  }

  /// A source that has stored its tokens in place leaves only the rows of each token's further experts to be copied.
  CROSSDOCK_DEVICE int tokens(int source) const {
    const bool complete = step.handle.stored_in_place(source) != 0 && (source == step.shape.rank || !step.shape.expand);
    return complete ? 0 : step.handle.tokens(source);
  }

  CROSSDOCK_DEVICE Operand operand(int source, int token, int k) const {
    const Entry found = entry(source, token, k);
    if (!step.is_local(found.expert)) return {};
    if (step.handle.stored_in_place(source) != 0 && found.position == first_row(source, token)) return {};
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
