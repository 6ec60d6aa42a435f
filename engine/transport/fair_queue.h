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

/// Decides whose slice a link sends next. A short transfer passes longer ones, a long one keeps moving beside any
/// number of short ones, and equal ones end in order. Each operation costs O(log n).
///
/// Transfers whose sizes have the same number of bits form a class, and the classes get equal shares of the bytes, by
/// start-time fair queueing. Within a class, the oldest transfer and the shortest take turns.
template <class Item>
class FairQueue {
 public:
  /// Each slice counts as at least `least_bytes`, for what it costs to send one at all.
  explicit FairQueue(std::uint64_t least_bytes = 4096) : least_bytes_(least_bytes) {}
  FairQueue(const FairQueue&) = delete;
  FairQueue& operator=(const FairQueue&) = delete;

  bool empty() const { return size_ == 0; }
  std::size_t size() const { return size_; }

  /// `nbytes` is the size of the whole transfer.
  void push_back(std::uint64_t nbytes, Item item) { insert(nbytes, std::move(item), false); }
  /// For one that has been in the queue before: it counts as the oldest.
  void push_front(std::uint64_t nbytes, Item item) { insert(nbytes, std::move(item), true); }

  /// The item whose turn it is.
  Item& front() { return next_->front()->item; }
  /// Ends the front item's turn, in which it sent `bytes`. With `finished`, it leaves the queue.
  void end_turn(std::uint64_t bytes, bool finished) {
    Class& group = *next_;
    if (finished) erase(group, group.front());
    group.serves_shortest = !group.serves_shortest;
    clock_ = group.served;
    group.served += std::max(bytes, least_bytes_);
    choose();
  }
  /// Drops the front item, which costs its class nothing.
  void pop_front() {
    erase(*next_, next_->front());
    choose();
  }

  template <class Predicate>
  void erase_if(const Predicate& chosen) {
    for (auto& [bits, group] : classes_) {
      for (auto at = group.by_age.begin(); at != group.by_age.end();) {
        if (const auto entry = at++; chosen(entry->item)) erase(group, entry);
      }
    }
    choose();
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
  struct Class {
    std::list<Entry> by_age;
    BySize by_size;
    std::uint64_t served = 0;
    bool serves_shortest = false;

    Position front() { return serves_shortest ? by_size.begin()->second : by_age.begin(); }
  };

  void insert(std::uint64_t nbytes, Item item, bool oldest) {
    Class& group = classes_[static_cast<int>(std::bit_width(nbytes))];
    const bool was_idle = group.by_age.empty();
    const auto entry = group.by_age.insert(oldest ? group.by_age.begin() : group.by_age.end(), {std::move(item), {}});
    entry->indexed =
        group.by_size.emplace_hint(oldest ? group.by_size.lower_bound(nbytes) : group.by_size.end(), nbytes, entry);
    ++size_;
    if (!was_idle) return;
    group.served = std::max(group.served, clock_);  // an idle class saves up no share
    choose();
  }

  void erase(Class& group, Position entry) {
    group.by_size.erase(entry->indexed);
    group.by_age.erase(entry);
    --size_;
  }

  void choose() {
    next_ = nullptr;
    if (empty()) return;
    for (auto& [bits, group] : classes_) {
      if (!group.by_age.empty() && (!next_ || group.served < next_->served)) next_ = &group;
    }
  }

  std::uint64_t least_bytes_;
  std::map<int, Class> classes_;
  Class* next_ = nullptr;
  std::uint64_t clock_ = 0;  ///< What the last class to have a turn had been served by then.
  std::size_t size_ = 0;
};

}  // namespace crossdock
