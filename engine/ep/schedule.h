#pragma once

// The order in which one call takes its chunks through their stages.

#include <optional>

#include "engine/ep/protocol/calls.h"

namespace crossdock::ep {

/// Gives the iterations of a call, one after another. Each stage lags a few chunks behind the one before it, so that
/// the wire is busy while the kernels are.
///
/// A window has L chunks, and a call's windows take two buffers in turn. So chunk c + 2L overwrites chunk c. A rank
/// announces chunk c + L only once it has finished with chunk c, which makes that announcement the credit for chunk
/// c + 2L. A call of several windows therefore runs whole windows, and sends even their empty chunks.
///
/// Ranks may have different schedules. None can deadlock, since a rank waits for a stage's inputs only once it has
/// itself taken that chunk through the earlier stages.
class Schedule {
 public:
  /// How far the iterations may go.
  enum class Until : std::uint8_t {
    sent,     ///< Send the first window, and wait for no far rank.
    arrived,  ///< Stop once the first chunk has arrived, before the outputs are needed.
    done,
  };

  explicit Schedule(const DispatchCall& call);
  explicit Schedule(const CombineCall& call);

  /// Leaves out the chunks that no rank has tokens for.
  void limit_to(int most_tokens);
  std::optional<Iteration> next(Until until);

  /// Whether the second half reads the call's input.
  bool holds_input() const { return input_chunks_ > window_chunks_; }
  /// Whether the peers' second halves may have to wait for this rank's.
  bool holds_up_peers() const { return chunks_ > window_chunks_ || serves_peers_; }

 private:
  Schedule(const Shape& shape, int most_tokens);

  Chunk chunk_at(int index) const { return {index, index / window_chunks_, index % window_chunks_}; }
  /// The stages of the next iteration.
  Iteration plan(Until until) const;
  /// Has the iteration wait for the inputs of the planned one. Returns whether any were missing.
  bool await_inputs(const Iteration& planned, Iteration& iteration);

  int chunk_tokens_;
  int window_chunks_;
  int chunks_ = 0;
  int input_chunks_ = 0;
  bool is_combine_ = false;
  /// The second half passes on far ranks' tokens, or tells peers that it has read their results in place.
  bool serves_peers_ = false;
  bool has_middle_ = false;
  bool must_count_ = false;
  bool has_begun_ = false;
  int middle_lag_ = 0;
  int last_lag_ = 0;

  // How many chunks have been through each stage, and how many have been waited for.
  int first_ = 0;
  int middle_ = 0;
  int last_ = 0;
  int awaited_middle_ = 0;
  int awaited_last_ = 0;
};

}  // namespace crossdock::ep
