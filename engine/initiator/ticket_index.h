#pragma once

// An index from tickets to the objects that use them.

#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/os/sweep.h"
#include "engine/wire/ticket.h"

namespace crossdock {

/// Finds the live objects that belong to a ticket, without keeping any of them alive. Adding and finding cost the same
/// however many tickets there are. Used under the peer's lock.
template <class T>
class TicketIndex {
 public:
  void add(TicketId ticket, const std::shared_ptr<T>& item) {
    sweep_.erase_if_doubled(items_, [](const auto& entry) { return entry.second.expired(); });
    items_.emplace(ticket, item);
  }

  /// As `find`, but also removes the objects from the index.
  std::vector<std::shared_ptr<T>> take(TicketId ticket) {
    std::vector<std::shared_ptr<T>> found = find(ticket);
    items_.erase(ticket);
    return found;
  }

  std::vector<std::shared_ptr<T>> find(TicketId ticket) const {
    std::vector<std::shared_ptr<T>> found;
    for (auto [at, end] = items_.equal_range(ticket); at != end; ++at) {
      if (auto item = at->second.lock()) found.push_back(std::move(item));
    }
    return found;
  }

  /// Returns up to `limit` live objects, of any tickets.
  std::vector<std::shared_ptr<T>> list(std::size_t limit = ~std::size_t{0}) {
    std::vector<std::shared_ptr<T>> found;
    for (auto at = items_.begin(); at != items_.end() && found.size() < limit;) {
      std::shared_ptr<T> item = at->second.lock();
      at = item ? std::next(at) : items_.erase(at);
      if (item) found.push_back(std::move(item));
    }
    return found;
  }

 private:
  std::unordered_multimap<TicketId, std::weak_ptr<T>> items_;
  AmortizedSweep sweep_;
};

}  // namespace crossdock
