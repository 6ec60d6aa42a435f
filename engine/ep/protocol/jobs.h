#pragma once

// A job tells a ThreadGroup which rows a stage moves, and leaves it to the ThreadGroup to divide the work.
//
// A job covers `sources()` ranks, each with `tokens(source)` tokens. Each token has one row of its own, `token_row`,
// and up to `entries()` other rows, its operands, which `operand(source, token, k)` gives. Operands are taken in the
// order of their keys. Of several operands with the same key, only the first counts.
//
// ThreadGroup::copy_rows copies the token's row to each operand.
// ThreadGroup::sum_rows stores the weighted sum of the operands in the token's row. If the job has `per_expert_rows()`,
// it instead copies each operand to the row that lies `key` rows after the token's.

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

  CROSSDOCK_DEVICE int sources() const { return step.shape.ranks; }
  CROSSDOCK_DEVICE int max_tokens() const { return step.shape.max_tokens; }
  CROSSDOCK_DEVICE int tokens(int source) const { return step.handle.tokens(source); }
  CROSSDOCK_DEVICE int entries() const { return step.shape.top_k; }
  /// One thread calls this once for each token. `present` has a bit for each entry that has an operand.
  CROSSDOCK_DEVICE void on_token(int /*source*/, int /*token*/, unsigned /*present*/) const {}

  CROSSDOCK_DEVICE Row row(const char* rows, std::int64_t index, char* scales = nullptr) const {
    return {const_cast<char*>(rows) + index * step.call.row_bytes,
            scales ? scales + index * step.call.scale_bytes : nullptr};
  }
  CROSSDOCK_DEVICE Row row(const TokenMessage& message, std::int64_t index) const {
    return row(message.rows(), index, message.scales());
  }

  const Step<Threads, CallType>& step;
};

/// Narrows a job to this rank's own tokens.
template <class Base>
struct OwnTokens : Base {
  CROSSDOCK_DEVICE int sources() const { return 1; }
  CROSSDOCK_DEVICE int max_tokens() const { return this->step.call.tokens; }
  CROSSDOCK_DEVICE int tokens(int /*source*/) const { return max_tokens(); }
};

}  // namespace crossdock::ep
