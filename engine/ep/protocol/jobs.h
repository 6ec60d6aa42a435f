#pragma once

// A job tells a ThreadGroup which rows of one chunk a stage moves, and leaves it to the ThreadGroup to divide the work.
//
// A job covers `sources()` ranks, each with `tokens(source)` tokens, and takes those that lie in its chunk. Each token
// has one row of its own, `token_row`, and up to `entries()` other rows, its operands, which `operand(source, token,
// k)` gives. Operands are taken in the order of their keys. Of several operands with the same key, only the first
// counts.
//
// ThreadGroup::copy_rows copies the token's row to each operand.
// ThreadGroup::sum_rows stores the weighted sum of the operands in the token's row. If the job has `per_expert_rows()`,
// it instead copies each operand to a row of a message. That lies `key` rows after the token's, or if the job says that
// the source's rows are packed, right after the previous operand's.

#include "engine/ep/protocol/step.h"

namespace crossdock::ep {

struct Row {
  char* bytes = nullptr;
  char* scales = nullptr;
};

struct Operand {
  static constexpr int kNone = 0x7fffffff;  ///< The key of an entry that has no operand.

  int key = kNone;
  Row row{};
  float weight = 1;
};

/// The defaults, which cover every rank's tokens. A job hides the members that it changes.
template <class Threads, class CallType>
struct Job {
  /// Whether a token with no operands gets a row of zeros. Otherwise it is skipped.
  static constexpr bool kZeroesEmptyRows = false;
  /// Whether the job has one source, and much the same work for each token.
  static constexpr bool kHasOwnTokens = false;
  /// Whether the rows that the job writes are read again by a later stage, and so are worth a place in the cache.
  static constexpr bool kStagesRows = true;

  CROSSDOCK_DEVICE int sources() const { return step.shape.ranks; }
  CROSSDOCK_DEVICE int max_tokens() const { return step.shape.max_tokens; }
  CROSSDOCK_DEVICE int tokens(int source) const { return step.handle.tokens(source); }
  CROSSDOCK_DEVICE int entries() const { return step.shape.top_k; }
  /// Whether each token is known to have exactly one operand, which saves sorting them.
  CROSSDOCK_DEVICE bool has_one_operand() const { return false; }
  CROSSDOCK_DEVICE int first_token() const { return step.shape.first_token_of(chunk); }

  /// A row of a dense array, whose scales are in another.
  CROSSDOCK_DEVICE Row row(const char* rows, std::int64_t index, char* scales = nullptr) const {
    return {const_cast<char*>(rows) + index * step.call.row_bytes,
            scales ? scales + index * step.call.scale_bytes : nullptr};
  }
  /// A row of a message, by its index in the chunk.
  CROSSDOCK_DEVICE Row message_row(char* rows, int index) const {
    char* bytes = rows + std::int64_t{index} * step.shape.message_layout.row_stride;
    return {bytes, bytes + step.shape.message_layout.scales_at};
  }

  const Step<Threads, CallType>& step;
  const Chunk& chunk;
};

/// Narrows a job to this rank's own tokens.
template <class Base>
struct OwnTokens : Base {
  static constexpr bool kHasOwnTokens = true;

  CROSSDOCK_DEVICE int sources() const { return 1; }
  CROSSDOCK_DEVICE int max_tokens() const { return this->step.call.tokens; }
  CROSSDOCK_DEVICE int tokens(int /*source*/) const { return max_tokens(); }
};

/// How many rows cross between two nodes for one chunk.
CROSSDOCK_DEVICE int packed_rows(const Shape& shape, const PackingIndex& packing, Chunk chunk, bool by_entry) {
  const int first = shape.first_token_of(chunk);
  const int tokens = shape.tokens_in(chunk, packing.tokens);
  return tokens > 0 ? packing.rows_between(first, first + tokens, by_entry, by_entry ? tokens * shape.top_k : tokens)
                    : 0;
}

}  // namespace crossdock::ep
