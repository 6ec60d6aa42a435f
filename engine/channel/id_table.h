#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace crossdock {

template <class Id>
std::uint32_t slot_of_id(Id id) {
  return static_cast<std::uint32_t>(id);
}

/// Finds entries by ids that are never reused, with no hashing. An id is a serial number above the index of a slot.
/// Each entry has its id in a member `id`.
template <class Id, class Entry>
class IdTable {
 public:
  Entry& add(std::unique_ptr<Entry> entry) {
    const auto slot =
        static_cast<std::uint64_t>(std::ranges::find(slots_, nullptr, &std::unique_ptr<Entry>::get) - slots_.begin());
    if (slot == slots_.size()) slots_.emplace_back();
    entry->id = Id{++added_ << 32 | slot};
    return *(slots_[slot] = std::move(entry));
  }

  /// Returns null if there is no such entry.
  Entry* find(Id id) const {
    Entry* entry = slot_of_id(id) < slots_.size() ? slots_[slot_of_id(id)].get() : nullptr;
    return entry && entry->id == id ? entry : nullptr;
  }

  std::unique_ptr<Entry> take(Id id) { return find(id) ? std::move(slots_[slot_of_id(id)]) : nullptr; }

  std::vector<Entry*> all() const {
    std::vector<Entry*> entries;
    for (const auto& slot : slots_) {
      if (slot) entries.push_back(slot.get());
    }
    return entries;
  }

 private:
  std::vector<std::unique_ptr<Entry>> slots_;
  std::uint64_t added_ = 0;
};

}  // namespace crossdock
