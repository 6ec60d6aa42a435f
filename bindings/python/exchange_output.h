#pragma once

// Makes the output of a small torch.distributed call from the slots that a `SlotExchange` has received.

#include <optional>
#include <span>

#include "crossdock/memory.h"
#include "engine/collectives/blocks.h"

namespace crossdock::python {

/// The output is made of blocks of one size: those that were received, in order, and perhaps one of the source's.
struct ExchangeOutput {
  struct OwnBlock {
    unsigned position = 0;     ///< Its place among all the blocks.
    std::uint64_t offset = 0;  ///< Where it starts in the source.
  };

  /// Reduces or copies the blocks, and returns once that has ended. With one address in `outputs`, copies lie there one
  /// after another. Otherwise each block has an address of its own.
  void make(collectives::Blocks received, const char* source, std::span<char* const> outputs, Place place,
            void* stream) const;

  std::optional<OwnBlock> own;
  std::optional<collectives::Reduction> reduction;  ///< Only a GPU can reduce.
};

}  // namespace crossdock::python
