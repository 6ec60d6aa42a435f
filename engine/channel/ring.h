#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace crossdock {

/// A first-in, first-out queue that allocates only in `reserve`. Each entry has a position, which counts the entries
/// that were pushed before it.
template <class Entry>
class Ring {
 public:
  /// Makes room for this many entries in all.
  void reserve(std::size_t capacity) {
    if (capacity <= entries_.size()) return;
    std::vector<Entry> larger(std::bit_ceil(capacity));
    for (std::uint64_t at = begin_; at != end_; ++at) larger[at & (larger.size() - 1)] = (*this)[at];
    entries_.swap(larger);
    mask_ = entries_.size() - 1;
  }

  std::uint64_t begin() const { return begin_; }
  std::uint64_t end() const { return end_; }
  std::size_t size() const { return end_ - begin_; }
  bool empty() const { return begin_ == end_; }

  Entry& operator[](std::uint64_t position) { return entries_[position & mask_]; }
  const Entry& operator[](std::uint64_t position) const { return entries_[position & mask_]; }
  /// Returns the new entry, for the caller to fill. The caller knows that there is room.
  Entry& push() { return (*this)[end_++]; }
  /// The result is valid until the next `push`.
  const Entry& pop() { return (*this)[begin_++]; }

 private:
  std::vector<Entry> entries_;
  std::uint64_t mask_ = 0;
  std::uint64_t begin_ = 0;
  std::uint64_t end_ = 0;
};

}  // namespace crossdock
