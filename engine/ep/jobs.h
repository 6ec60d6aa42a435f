#pragma once

// Which rows each stage moves. A job has `sources()` ranks with up to `most_tokens()` each. For each of a token's k
// entries it gives a term. Of terms with one key only the first counts, and they are taken in the order of their keys.
//
// To spread is to copy the token's `pivot` to each term. To sum is to add the terms, by their weights, into its pivot;
// or, if the job keeps them apart, to copy each to the row that its key counts from the pivot.

#include "engine/ep/step.h"

namespace crossdock::ep {

struct Row {
  char* bytes = nullptr;
  char* scales = nullptr;
};

struct Term {
  static constexpr int kNone = 0x7fffffff;

  int key = kNone;
  Row row{};
  float weight = 1;
};

template <class Crew>
struct Job {
  /// Whether a token with no terms gets zeros; and whether a lone term of weight 1 may be copied, not added to zero.
  static constexpr bool kZeroes = false;
  static constexpr bool kCopies = false;

  CROSSDOCK_STEP int sources() const { return step.shape.ranks; }
  CROSSDOCK_STEP int most_tokens() const { return step.shape.max_tokens; }
  CROSSDOCK_STEP int tokens(int source) const { return step.handle.tokens(source); }
  CROSSDOCK_STEP bool quantizes() const { return false; }
  CROSSDOCK_STEP bool keeps_apart() const { return false; }
  CROSSDOCK_STEP int entries() const { return step.shape.top_k; }
  /// From one of a term's scales to the next, in words.
  CROSSDOCK_STEP int scale_stride() const { return 1; }
  /// Called once for each token, by one thread, with a bit for each entry that has a term.
  CROSSDOCK_STEP void note(int /*source*/, int /*token*/, unsigned /*terms*/) const {}

  CROSSDOCK_STEP Row row(const char* rows, std::int64_t index, char* scales = nullptr) const {
    return {const_cast<char*>(rows) + index * step.call.row_bytes,
            scales ? scales + index * step.call.scale_bytes : nullptr};
  }
  CROSSDOCK_STEP Row row(const Parcel& parcel, std::int64_t index) const {
    return row(parcel.rows(), index, parcel.scales());
  }

  // For combines.
  CROSSDOCK_STEP Row result(int index) const {
    return {const_cast<char*>(step.call.input) + index * step.call.input_stride};
  }
  /// Where a rank of this node leaves its share of a token, or of its kth entry.
  CROSSDOCK_STEP Row share(int rank, int source, int token, int k = 0) const {
    return answer(step.slot_of(rank), std::int64_t{source} * step.shape.max_tokens + token, k);
  }
  CROSSDOCK_STEP Row answer(const Parcel& parcel, std::int64_t token, int k = 0) const {
    return row(parcel, step.call.apart ? token * step.shape.top_k + k : token);
  }
  CROSSDOCK_STEP Parcel answers(int source) const {
    return {step.state.contacts[source].answers[step.slot], step.shape};
  }
  /// Whether an earlier entry of the token names the same expert, and so has the same row.
  CROSSDOCK_STEP bool repeats(int source, int token, int k) const {
    const int expert = step.handle.entry(source, token, k).expert;
    bool found = false;
    for (int earlier = 0; earlier < k; ++earlier) found |= step.handle.entry(source, token, earlier).expert == expert;
    return found;
  }
  CROSSDOCK_STEP void mark(int source, int token, unsigned terms) const {
    answers(source).marks()[token] = static_cast<int>(step.call.apart || terms == 0 ? terms : 1);
  }

  const Step<Crew>& step;
};

/// A job on this rank's own tokens.
template <class Crew>
struct OwnJob : Job<Crew> {
  CROSSDOCK_STEP int sources() const { return 1; }
  CROSSDOCK_STEP int most_tokens() const { return this->step.call.tokens; }
  CROSSDOCK_STEP int tokens(int /*source*/) const { return most_tokens(); }
};

/// Each token to its final row on the ranks that take it directly, and to this rank's parcels for the rest.
template <class Crew>
struct Send : OwnJob<Crew> {
  using Job<Crew>::step;

  CROSSDOCK_STEP bool quantizes() const { return step.call.quantizes(); }
  CROSSDOCK_STEP Row pivot(int /*source*/, int token) const {
    const Call& call = step.call;
    if (!quantizes()) return this->row(call.input, token, const_cast<char*>(call.input_scales));
    return {const_cast<char*>(call.input) + std::int64_t{token} * call.width * bytes_of(call.element)};
  }

  CROSSDOCK_STEP Term term(int /*source*/, int token, int k) const {
    const Shape& shape = step.shape;
    const State& state = step.state;
    const std::int64_t wanted = step.call.experts[token * shape.top_k + k];
    if (wanted < 0 || wanted >= shape.experts) return {};
    const auto expert = static_cast<int>(wanted);
    const int rank = shape.rank_of(expert);
    const Parcel near = step.parcel_of(shape.rank);
    if (step.call.direct && state.their_rows[rank]) {
      const int index = state.first_rows[shape.bin_of(expert)] + near.entries()[token * shape.top_k + k].position;
      const int key = rank == shape.rank && shape.expand ? 2 + kMaxRanks + k : 2 + rank;
      return {key, this->row(state.their_rows[rank], index, state.their_scales[rank])};
    }
    const Parcel far(state.far_parcels[step.slot], shape);
    if (step.is_near(rank) || far.rows() == near.rows()) return {0, this->row(near, token)};
    return {1, this->row(far, token)};
  }
};

/// Each token that has come to each of its rows here.
template <class Crew>
struct Gather : Job<Crew> {
  using Job<Crew>::step;

  CROSSDOCK_STEP Entry entry(int source, int token, int k) const {
    const Shape& shape = step.shape;
    Entry found = step.parcel_of(source).entries()[token * shape.top_k + k];
    if (found.expert < 0 || found.expert >= shape.experts) found.expert = -1;
    if (!step.is_local(found.expert)) return found;
    const std::int64_t index = std::int64_t{found.position} +
                               step.handle.first_row(shape.expand ? found.expert - step.first_expert() : 0, source);
    if (index < 0 || index >= step.call.rows) found.expert = -1;
    found.position = static_cast<int>(index);
    return found;
  }

  /// Of the expert's row: the sum, in top-k order, over the token's entries that name the expert.
  CROSSDOCK_STEP float row_weight(int source, int token, int expert) const {
    const Entry* entries = step.parcel_of(source).entries() + token * step.shape.top_k;
    float sum = -0.0F;  // which changes no bit of a lone weight
    for (int k = 0; k < step.shape.top_k; ++k) {
      if (const Entry found = entries[k]; found.expert == expert) sum += found.weight;
    }
    return sum;
  }

  /// The row of its first expert here, or -1.
  CROSSDOCK_STEP int first_row(int source, int token) const {
    for (int k = 0; k < step.shape.top_k; ++k) {
      if (const Entry found = entry(source, token, k); step.is_local(found.expert)) return found.position;
    }
    return -1;
  }
  CROSSDOCK_STEP int scale_stride() const { return step.call.scale_panel; }
  CROSSDOCK_STEP Row final_row(int index) const {
    const Call& call = step.call;
    Row found = this->row(call.output, index, call.scales);
    if (call.scale_panel > 1) found.scales -= std::int64_t{index % call.scale_panel} * (call.scale_bytes - 4);
    return found;
  }

  CROSSDOCK_STEP Row pivot(int source, int token) const {
    if (step.handle.stored(source) == 0) return this->row(step.parcel_of(source), token);
    return final_row(first_row(source, token));
  }

  /// One that has stored its own rows has left only those of a token's further experts to be copied.
  CROSSDOCK_STEP int tokens(int source) const {
    const bool complete = step.handle.stored(source) != 0 && (source == step.shape.rank || !step.shape.expand);
    return complete ? 0 : step.handle.tokens(source);
  }

  CROSSDOCK_STEP Term term(int source, int token, int k) const {
    const Entry found = entry(source, token, k);
    if (!step.is_local(found.expert)) return {};
    if (step.handle.stored(source) != 0 && found.position == first_row(source, token)) return {};
    return {step.shape.expand ? k : 0, final_row(found.position)};
  }

  /// Puts an entry in the handle, and beside its row.
  CROSSDOCK_STEP void record(int source, int token, int k) const {
    const Entry found = step.handle.entry(source, token, k) = entry(source, token, k);
    const bool local = step.is_local(found.expert);
    if (local && step.call.row_tokens) step.call.row_tokens[found.position] = token;
    if (step.shape.expand) {
      if (local && step.call.row_weights)
        step.call.row_weights[found.position] = row_weight(source, token, found.expert);
      return;
    }
    const int index = local ? found.position : first_row(source, token);
    if (index < 0) return;
    const std::int64_t at = std::int64_t{index} * step.shape.top_k + k;
    const bool ours = step.is_local(found.label);
    step.call.row_experts[at] = ours ? found.label - step.first_expert() : -1;
    step.call.row_weights[at] = ours || step.call.keeps_weights ? found.weight : 0;
  }
};

/// Whether the last sum takes this rank's own share from the caller's tensor.
CROSSDOCK_STEP bool reads_own_results(const Call& call) {
  return call.fused && (!call.shape.expand || call.apart) && call.shape.nodes == 1;
}

/// This rank's share of each token.
template <class Crew>
struct Share : Job<Crew> {
  using Job<Crew>::step;
  static constexpr bool kCopies = true;

  CROSSDOCK_STEP int tokens(int source) const {
    return source == step.shape.rank && reads_own_results(step.call) ? 0 : step.handle.tokens(source);
  }
  CROSSDOCK_STEP bool keeps_apart() const { return step.call.apart; }
  CROSSDOCK_STEP Row pivot(int source, int token) const {
    return step.shape.alone ? this->answer(this->answers(source), token) : this->share(step.shape.rank, source, token);
  }
  CROSSDOCK_STEP void note(int source, int token, unsigned terms) const {
    if (step.shape.alone) this->mark(source, token, terms);
  }

  CROSSDOCK_STEP Term term(int source, int token, int k) const {
    const Entry found = step.handle.entry(source, token, k);
    if (!step.is_local(found.expert)) return {};
    // Without weights, a row counts once.
    if (step.shape.expand && !step.call.weighted && !step.call.apart && this->repeats(source, token, k)) return {};
    return {step.shape.expand ? k : 0, this->result(found.position), step.call.weighted ? found.weight : 1};
  }
};

/// This node's sum for each token of the ranks whose gateway this is.
template <class Crew>
struct Forward : Job<Crew> {
  using Job<Crew>::step;

  CROSSDOCK_STEP int tokens(int source) const {
    return step.state.contacts[source].answers[0] ? step.handle.tokens(source) : 0;
  }
  CROSSDOCK_STEP bool keeps_apart() const { return step.call.apart; }
  CROSSDOCK_STEP Row pivot(int source, int token) const { return this->answer(this->answers(source), token); }
  CROSSDOCK_STEP void note(int source, int token, unsigned terms) const { this->mark(source, token, terms); }

  CROSSDOCK_STEP Term term(int source, int token, int k) const {
    const int expert = step.handle.entry(source, token, k).expert;
    if (expert < 0) return {};
    const int rank = step.shape.rank_of(expert);
    if (!step.is_near(rank)) return {};
    return {step.call.apart ? k : rank, this->share(rank, source, token, k)};
  }
};

/// Each of this rank's tokens, from its biases, and the ranks' shares or the nodes' sums.
template <class Crew>
struct Finish : OwnJob<Crew> {
  using Job<Crew>::step;
  static constexpr bool kZeroes = true;

  CROSSDOCK_STEP int entries() const { return step.shape.top_k + (step.call.biases[0] ? 2 : 0); }
  CROSSDOCK_STEP Row pivot(int /*source*/, int token) const { return this->row(step.call.output, token); }

  CROSSDOCK_STEP Term term(int /*source*/, int token, int k) const {
    const Shape& shape = step.shape;
    const Call& call = step.call;
    if (k >= shape.top_k) {
      const char* bias = k == shape.top_k ? call.biases[0] : call.biases[1];
      return bias ? Term{k - entries(), this->row(bias, token)} : Term{};
    }
    const Entry found = step.handle.entry(shape.rank, token, k);
    const int at = token * shape.top_k + k;
    if (found.expert < 0 || (call.experts && call.experts[at] < 0)) return {};
    if (call.apart && !call.weights && this->repeats(shape.rank, token, k)) return {};
    const int rank = shape.rank_of(found.expert);
    if (step.is_masked(rank)) return {};
    return {key(token, k, rank), source_row(token, k, rank, found.position), call.weights ? call.weights[at] : 1};
  }

  CROSSDOCK_STEP int sender(int rank) const { return step.shape.nodes > 1 ? step.state.contacts[rank].node : rank; }

  CROSSDOCK_STEP int key(int token, int k, int rank) const {
    if (step.call.apart) return k;
    if (!step.call.by_slot) return sender(rank);
    for (int later = step.shape.top_k - 1; later > k; --later) {
      const int expert = step.handle.entry(step.shape.rank, token, later).expert;
      if (expert >= 0 && sender(step.shape.rank_of(expert)) == sender(rank)) return later;
    }
    return k;
  }

  CROSSDOCK_STEP Row source_row(int token, int k, int rank, int position) const {
    const Shape& shape = step.shape;
    const State& state = step.state;
    if (shape.nodes > 1)
      return this->answer({state.contacts[state.contacts[rank].replier].replies[step.slot], shape}, token, k);
    if (rank == shape.rank && reads_own_results(step.call)) return this->result(position);
    if (const char* lent = state.their_rows[rank]) return this->row(lent, position);
    return this->share(rank, shape.rank, token, k);
  }
};

}  // namespace crossdock::ep
