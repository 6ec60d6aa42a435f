#pragma once

// Encodes and decodes one block on the CPU.

#include <array>
#include <cstdint>

#include "engine/compression/format.h"
#include "engine/compression/prefetcher.h"

namespace crossdock::compression {

using BlockWords = std::array<std::uint32_t, kBlockWords>;

/// `number` is the block's position in its slice. `body` must have room for kBlockBytes. The result's offset is 0.
BlockEntry encode_block(const BlockWords& words, std::uint32_t number, char* body, Prefetcher prefetcher);

/// The entry must be of a valid index, and `body` must hold `entry.nbytes()`. Returns false if the block is damaged.
bool decode_block(const BlockEntry& entry, std::uint32_t number, const char* body, BlockWords& words,
                  Prefetcher prefetcher);

}  // namespace crossdock::compression
