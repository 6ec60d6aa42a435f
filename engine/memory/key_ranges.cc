#include "engine/memory/key_ranges.h"

namespace crossdock {

std::shared_ptr<KeyRange> KeyRanges::add_registered(std::uint64_t base, std::uint64_t size) {
  sweep_.erase_if_doubled(registered_, [](const auto& entry) { return entry.second.expired(); });
  auto range = std::make_shared<KeyRange>(base, size);
  registered_.emplace(base, range);
  return range;
}

// Only the range that starts nearest is examined. Missing a larger range around it merely costs one more registration.
std::shared_ptr<KeyRange> KeyRanges::find_enclosing(std::uint64_t base, std::uint64_t size) {
  for (const auto after = registered_.upper_bound(base); after != registered_.begin();) {
    const auto nearest = std::prev(after);
    if (const std::shared_ptr<KeyRange> range = nearest->second.lock()) {
      return base + size <= range->base + range->size ? range : nullptr;
    }
    registered_.erase(nearest);
  }
  return nullptr;
}

std::shared_ptr<KeyRange> KeyRanges::borrow(std::uint64_t base, std::uint64_t size) {
  if (std::shared_ptr<KeyRange> outer = find_enclosing(base, size)) return outer;
  const auto [entry, is_new] = borrowed_.try_emplace({base, size});
  if (!is_new) return entry->second;
  entry->second = std::make_shared<KeyRange>(base, size);
  borrowed_by_age_.push_back(entry);
  if (borrowed_.size() > kMaxBorrowed) {
    borrowed_.erase(borrowed_by_age_.front());
    borrowed_by_age_.pop_front();
  }
  return entry->second;
}

}  // namespace crossdock
