#pragma once

#include <cstdint>

namespace crossdock {

/// An operation on an aligned 64-bit word. It yields the old value, and travels on the wire as it is.
struct Atomic {
  enum class Kind : std::uint64_t { add = 0, compare_swap = 1 };

  Kind kind = Kind::add;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
};

/// For a word in host memory. Wakes any process that sleeps on it.
std::uint64_t apply_on_host(const Atomic& atomic, std::uint64_t address);

}  // namespace crossdock
