#pragma once

// Turns the experts that tokens name into the slots that hold those experts. A dispatch then routes by slot.

#include "engine/ep/protocol/shape.h"

namespace crossdock::ep {

struct SlotMapping {
  const std::int64_t* experts;  ///< Indexed by token and k.
  std::int64_t entries;
  std::int64_t top_k;
  /// The slots of expert `e` are at the indices from `table[e]` up to `table[e + 1]`. Each expert has at least one.
  const int* table;
  int num_experts;
  int rank;
  std::int64_t* slots;  ///< The output, shaped as `experts`.

  /// Tokens take an expert's replicas in turn. Each rank starts at another, so that small batches spread too.
  CROSSDOCK_HOST_DEVICE void map(std::int64_t entry) const {
    const std::int64_t expert = experts[entry];
    if (expert < 0 || expert >= num_experts) {
      slots[entry] = expert == -1 ? -1 : kMaxExperts;  // The dispatch refuses that slot.
      return;
    }
    const int replicas = table[expert + 1] - table[expert];
    slots[entry] = table[table[expert] + (entry / top_k + rank) % replicas];
  }
};

}  // namespace crossdock::ep
