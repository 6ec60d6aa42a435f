// Lets libFuzzer follow code that GCC compiled. GCC calls a hook in each basic block, where clang keeps counters.

#include <array>
#include <cstdint>

namespace {

constexpr unsigned kCounterBits = 15;

[[gnu::section("__libfuzzer_extra_counters"), gnu::used]] std::array<std::uint8_t, 1U << kCounterBits> counters;

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the compiler chose these names
extern "C" {

// The linker puts it in place of libFuzzer's hook, which only exits.
void __wrap___sanitizer_cov_trace_pc() {
  // Counted from our own data, so that a seed gives the same run wherever the program is loaded.
  const auto block =
      reinterpret_cast<std::uintptr_t>(__builtin_return_address(0)) - reinterpret_cast<std::uintptr_t>(counters.data());
  ++counters[block * 0x9e3779b97f4a7c15 >> (64 - kCounterBits)];
}

void __sanitizer_cov_trace_cmpf(float /*left*/, float /*right*/) {}
void __sanitizer_cov_trace_cmpd(double /*left*/, double /*right*/) {}
}
// NOLINTEND(bugprone-reserved-identifier)
