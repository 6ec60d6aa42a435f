#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/wire/ticket.h"

namespace crossdock {

/// Finds the live objects that belong to a ticket, without keeping any alive. Each call costs the same however many
/// tickets there are.
template <class T>
class TicketIndex {
 public:
  void add(TicketId ticket, const std::shared_ptr<T>& item) {
    if (items_.size() > 2 * size_after_sweep_) {
      std::erase_if(items_, [](const auto& entry) { return entry.second.expired(); });
      size_after_sweep_ = items_.size();
    }
    items_.emplace(ticket, item);
  }

  /// Removes them from the index.
  std::vector<std::shared_ptr<T>> take(TicketId ticket) {
    std::vector<std::shared_ptr<T>> found = of(ticket);
    items_.erase(ticket);
    return found;
  }

  std::vector<std::shared_ptr<T>> of(TicketId ticket) const {
    std::vector<std::shared_ptr<T>> found;
    for (auto [at, end] = items_.equal_range(ticket); at != end; ++at) {
      if (auto item = at->second.lock()) found.push_back(std::move(item));
    }
    return found;
  }

  /// Of any tickets.
  std::vector<std::shared_ptr<T>> some(std::size_t most = ~std::size_t{0}) {
    std::vector<std::shared_ptr<T>> found;
    for (auto at = items_.begin(); at != items_.end() && found.size() < most;) {
      std::shared_ptr<T> item = at->second.lock();
      at = item ? std::next(at) : items_.erase(at);
      if (item) found.push_back(std::move(item));
    }
    return found;
  }

 private:
  std::unordered_multimap<TicketId, std::weak_ptr<T>> items_;
  std::size_t size_after_sweep_ = 0;
};

}  // namespace crossdock
