#include "engine/memory/id_pool.h"

#include <array>
#include <atomic>
#include <bit>

namespace crossdock {
namespace {

constexpr unsigned kLeastBits = 13;
constexpr unsigned kMostBits = 17;

// No lock, so that a fork can't catch one held.
using Shelf = std::array<std::atomic<std::uint64_t*>, 4>;
std::array<Shelf, kMostBits - kLeastBits + 1> shelves;

}  // namespace

std::shared_ptr<std::uint64_t[]> allocate_ids(std::size_t count) {
  const auto bits = static_cast<unsigned>(std::bit_width(count - 1));
  if (bits < kLeastBits || bits > kMostBits) return std::make_shared_for_overwrite<std::uint64_t[]>(count);

  Shelf& shelf = shelves[bits - kLeastBits];
  std::uint64_t* words = nullptr;
  for (auto& place : shelf) {
    if (!words) words = place.exchange(nullptr);
  }
  return {words ? words : new std::uint64_t[std::size_t{1} << bits], [&shelf](std::uint64_t* unused) {
            for (auto& place : shelf) {
              if (unused) unused = place.exchange(unused);
            }
            delete[] unused;
          }};
}

}  // namespace crossdock
