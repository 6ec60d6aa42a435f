#pragma once

// The atomic operations that a peer can ask for, on host or GPU memory.

#include <cstdint>

namespace crossdock {

/// An operation on an aligned 64-bit word. The result is the old value. This struct is sent on the wire unchanged.
struct Atomic {
  enum class Kind : std::uint64_t { add = 0, compare_swap = 1 };

  Kind kind = Kind::add;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
};

/// Applies the operation to a word in host memory, and wakes any process that sleeps on the word.
std::uint64_t apply_on_host(const Atomic& atomic, std::uint64_t address);

}  // namespace crossdock
