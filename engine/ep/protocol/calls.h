#pragma once

// The arguments of each kind of call, and its iterations. The caller fills in a call, the group checks and completes it
// (prepare.h), and each iteration's kernel takes the same struct as its parameter.

#include "engine/ep/protocol/rank_state.h"

namespace crossdock::ep {

/// What a dispatch and a combine have in common. Every pointer is to dense memory on the group's device.
struct Call {
  // The caller sets these.
  const char* input = nullptr;  ///< The tokens of a dispatch, or the expert outputs of a combine.
  Element element = Element::bf16;
  /// The second half follows the first at once. The first half may then wait for peers, which saves a kernel launch.
  bool single_phase = false;
  int width = 0;          ///< The elements in a row.
  int tokens = 0;         ///< How many tokens this rank dispatches, or did dispatch.
  unsigned sms = 0;       ///< If not 0, a lower cap than the group's on the SMs that a kernel takes.
  int* handle = nullptr;  ///< The words of a DispatchHandle, which a dispatch fills and its combines read.
  /// The expert ids and weights of this rank's tokens, `top_k` for each. Null weights count as 1.
  const std::int64_t* experts = nullptr;
  const float* weights = nullptr;
  std::int64_t* wait_ns = nullptr;  ///< If not null, the nanoseconds spent waiting for each rank are added to it.

  // The group sets these.
  Shape shape{};
  RankState* state = nullptr;
  u64 routing = 0;  ///< For the MessageHeader.
  int slot = 0;
  int row_bytes = 0;
  // MessageHeader describes these three.
  bool in_place = false;
  int loan = -1;
  std::int64_t offset = 0;
};

/// Where the second half of a dispatch puts what has arrived.
struct DispatchOutputs {
  char* rows = nullptr;
  char* scales = nullptr;           ///< Row-major; but with slabs, column-major within each slab.
  std::int64_t* experts = nullptr;  ///< Only without `expand`: `top_k` local ids for each row.
  /// Without `expand`: `top_k` weights for each row. With `expand`: null, or the sum of each row's entries' weights.
  float* weights = nullptr;
  int* source_tokens = nullptr;  ///< Null, or each row's index among its sender's tokens.
};

struct DispatchCall : Call {
  static constexpr bool kIsCombine = false;
  static constexpr int kWorstCaseRows = -1;

  // The caller sets these.
  Fp8Mode fp8 = Fp8Mode::none;
  bool exact = true;  ///< The host waits to learn how many rows arrive, so that it can size the outputs to fit.
  /// In an exact call, more than `max_tokens` tokens are not an error. This rank then sends none, and tells every rank.
  bool may_overflow = false;
  bool keep_remote_weights = false;    ///< `outputs.weights` has the weights of other ranks' experts, instead of zeros.
  int rows = kWorstCaseRows;           ///< How many rows the outputs hold. An exact call works this out itself.
  const char* input_scales = nullptr;  ///< Words that travel with each row, if the call doesn't quantize.
  int scale_bytes = 0;                 ///< Of each row. The group sets it if the call quantizes.
  /// Only without `expand`: the ids to report beside the rows, if they differ from `experts`, which choose the ranks.
  const std::int64_t* labels = nullptr;
  /// In a backward pass: the handle of the forward dispatch. Ranks that name different ones, or none, fail the group.
  const int* forward_handle = nullptr;
  /// On a GPU: a segment of the pool that the caller has set aside, so that peers can store their rows in place.
  char* segment = nullptr;
  std::int64_t segment_bytes = 0;

  // The dispatch fills the arrays that these point to.
  int* counts = nullptr;   ///< For each local expert: its rows.
  int* offsets = nullptr;  ///< For each local expert, or without `expand` each source: its first row. Then the total.
  /// Null, or for each local expert and source: the source's first row within the expert's, times 2^32, plus its rows.
  std::int64_t* source_ranges = nullptr;

  // The group sets these.
  DispatchOutputs outputs;
  bool overflows = false;
  int scale_stride = 1;  ///< The words from one of a row's scales to the next, in `outputs.scales`.
  Divisor by_scale_stride{1};

  CROSSDOCK_HOST_DEVICE bool quantizes() const { return fp8 != Fp8Mode::none; }
  /// Whether the place of a sent row depends on the other tokens, so that the head takes an iteration of its own.
  CROSSDOCK_HOST_DEVICE bool counts_first() const { return in_place || shape.nodes > 1; }
};

/// What a combine in a backward pass adds up. Ranks that differ in it fail the group.
enum class Gradient : std::uint8_t { none, of_tokens, of_weights };

/// A combine reads `experts` and `weights` only with `per_expert_rows`. An id of -1 there leaves that entry out.
struct CombineCall : Call {
  static constexpr bool kIsCombine = true;
  static constexpr int scale_bytes = 0;
  static constexpr std::int64_t kDense = -1;

  // The caller sets these.
  bool weighted = true;  ///< Scale each row by the weight that was dispatched with it. Otherwise each row counts once.
  /// Send each expert's row back by itself, and add the rows in top-k order at the token's rank. The group needs a
  /// `max_tokens` of `top_k` times the call's.
  bool per_expert_rows = false;
  bool order_by_last_entry = false;  ///< Add the ranks' sums in the order of each rank's last entry, not by rank.
  bool captured = false;  ///< The call is going into a CUDA graph, which may outlive the pool and so must not use it.
  Gradient gradient = Gradient::none;
  /// The most tokens that any rank has dispatched, if the caller knows. That saves the iterations of empty chunks.
  int most_tokens = -1;
  std::int64_t input_rows = 0;
  std::int64_t input_stride = kDense;  ///< The bytes from one input row to the next.
  const char* biases[2] = {};          ///< Null, or arrays shaped as the output, which are added first.

  // The group sets these.
  u64 loan_use = 0;  ///< What the call stores in `ProxyMailbox::loan_uses` once all peers have read its loan.
  char* output = nullptr;

  CROSSDOCK_HOST_DEVICE int rows_per_token() const { return per_expert_rows ? shape.top_k : 1; }
};

/// The work of one kernel on a GPU.
///
/// Each chunk passes through two or three stages. An iteration runs each stage on at most one chunk, and raises the
/// flags of those chunks. Then one block waits for the inputs of the next iteration.
///
/// | Stage | In a dispatch | In a combine |
/// |---|---|---|
/// | first | `send` | `rank_sum` |
/// | middle, at a gateway | `fetch`, with a host relay | `node_sum` |
/// | last | `gather` | `final_sum` |
struct Iteration {
  Chunk first;
  Chunk middle;
  Chunk last;
  Chunk next_middle;
  Chunk next_last;
  bool counts = false;  ///< The iteration only makes the head of a dispatch, whose rows need it.
  bool begins = false;
  bool ends = false;
};

/// A change to a rank's state that must be ordered with its calls, and so runs on the device too.
struct ControlCall {
  enum class Action : std::uint8_t { abandon, mask, unmask, read_masks };

  Action action;
  int rank = 0;          ///< For `mask` and `unmask`.
  int* masks = nullptr;  ///< For `read_masks`: gets 1 or 0 for each rank.

  // The group sets these.
  Shape shape{};
  RankState* state = nullptr;
};

}  // namespace crossdock::ep
