#include "engine/memory/id_pool.h"

#include <array>
#include <atomic>
#include <bit>

namespace crossdock {
namespace {

constexpr unsigned kMinBits = 13;
constexpr unsigned kMaxBits = 17;

// The free arrays of one size. The list has no lock, so that a fork can't leave one locked in the child.
using FreeList = std::array<std::atomic<std::uint64_t*>, 4>;
std::array<FreeList, kMaxBits - kMinBits + 1> free_lists;

}  // namespace

std::shared_ptr<std::uint64_t[]> allocate_ids(std::size_t count) {
  const auto bits = static_cast<unsigned>(std::bit_width(count - 1));
  if (bits < kMinBits || bits > kMaxBits) return std::make_shared_for_overwrite<std::uint64_t[]>(count);

  FreeList& free_list = free_lists[bits - kMinBits];
  std::uint64_t* ids = nullptr;
  for (auto& slot : free_list) {
    if (!ids) ids = slot.exchange(nullptr);
  }
  return {ids ? ids : new std::uint64_t[std::size_t{1} << bits], [&free_list](std::uint64_t* unused) {
            for (auto& slot : free_list) {
              if (unused) unused = slot.exchange(unused);
            }
            delete[] unused;
          }};
}

}  // namespace crossdock
