#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>
#include <list>
#include <map>
#include <utility>
#include <vector>

namespace crossdock {

/// Decides whose slice a link sends next. A short transfer overtakes longer ones. A long transfer keeps moving beside
/// any number of short ones. Transfers of equal size end in order. Each operation costs O(log n). Not thread-safe.
///
/// Transfers whose sizes have the same number of bits form a size class. The classes get equal shares of the bytes, by
/// start-time fair queueing. Within a class, slices alternate between the oldest transfer and the shortest.
template <class Item>
class FairQueue {
 public:
  /// Each slice counts as at least `min_cost` bytes, which stands for the fixed cost of sending a slice.
  explicit FairQueue(std::uint64_t min_cost = 4096) : min_cost_(min_cost) {}
  FairQueue(const FairQueue&) = delete;
  FairQueue& operator=(const FairQueue&) = delete;

  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }

  /// `nbytes` is the size of the whole transfer.
  void push_back(std::uint64_t nbytes, Item item) { insert(nbytes, std::move(item), false); }
  /// Puts back an item that has been in the queue before. The item counts as the oldest of its class.
  void push_front(std::uint64_t nbytes, Item item) { insert(nbytes, std::move(item), true); }

  /// The item to send from next.
  Item& front() { return next_->front()->item; }
  /// Records that the front item has sent `bytes`, and chooses the next front. With `finished`, the item is removed.
  void charge_front(std::uint64_t bytes, bool finished) {
    SizeClass& size_class = *next_;
    if (finished) erase(size_class, size_class.front());
    size_class.serves_shortest = !size_class.serves_shortest;
    virtual_time_ = size_class.served;
    size_class.served += std::max(bytes, min_cost_);
    choose_class();
  }
  /// Removes the front item, and charges its class nothing.
  void pop_front() {
    erase(*next_, next_->front());
    choose_class();
  }

  template <class Predicate>
  void erase_if(const Predicate& predicate) {
    for (auto& [bits, size_class] : classes_) {
      for (auto at = size_class.by_age.begin(); at != size_class.by_age.end();) {
        if (const auto entry = at++; predicate(entry->item)) erase(size_class, entry);
      }
    }
    choose_class();
  }
  std::vector<Item> take_all() {
    std::vector<Item> items;
    erase_if([&](Item& item) {
      items.push_back(std::move(item));
      return true;
    });
    return items;
  }

 private:
  struct Entry;
  using Position = typename std::list<Entry>::iterator;
  using BySize = std::multimap<std::uint64_t, Position>;

  struct Entry {
    Item item;
    typename BySize::iterator indexed;
  };
  struct SizeClass {
    std::list<Entry> by_age;
    BySize by_size;
    std::uint64_t served = 0;  ///< The virtual time at which the class's next slice starts.
    bool serves_shortest = false;

    Position front() { return serves_shortest ? by_size.begin()->second : by_age.begin(); }
  };

  void insert(std::uint64_t nbytes, Item item, bool oldest) {
    SizeClass& size_class = classes_[static_cast<int>(std::bit_width(nbytes))];
    const bool was_idle = size_class.by_age.empty();
    const auto entry =
        size_class.by_age.insert(oldest ? size_class.by_age.begin() : size_class.by_age.end(), {std::move(item), {}});
    entry->indexed = size_class.by_size.emplace_hint(
        oldest ? size_class.by_size.lower_bound(nbytes) : size_class.by_size.end(), nbytes, entry);
    ++size_;
    if (!was_idle) return;
    // A class earns no credit while it is idle.
    size_class.served = std::max(size_class.served, virtual_time_);
    choose_class();
  }

  void erase(SizeClass& size_class, Position entry) {
    size_class.by_size.erase(entry->indexed);
    size_class.by_age.erase(entry);
    --size_;
  }

  void choose_class() {
    next_ = nullptr;
    if (empty()) return;
    for (auto& [bits, size_class] : classes_) {
      if (!size_class.by_age.empty() && (!next_ || size_class.served < next_->served)) next_ = &size_class;
    }
  }

  std::uint64_t min_cost_;
  std::map<int, SizeClass> classes_;
  SizeClass* next_ = nullptr;
  std::uint64_t virtual_time_ = 0;  ///< When the slice that was sent last started, in bytes.
  std::size_t size_ = 0;
};

}  // namespace crossdock
