#pragma once

#include "bindings/nixl/registry.h"

namespace crossdock::nixl {

/// A request's descriptors, grouped by the range that serves each side. They are unordered, and a span costs by its
/// parts and hardly by its blocks.
class Plan {
 public:
  /// Throws std::invalid_argument if the lists don't match, or name memory that isn't registered.
  Plan(const Registry& registry, const List& local, const List& remote, const std::string& agent, bool to_itself);

  /// All of the descriptors, as one transfer's two sides.
  std::pair<Span, RemoteSpan> spans() const;
  /// Each once.
  std::vector<std::shared_ptr<Opened>> targets() const;
  /// Moves descriptors from ranges that have been dropped to others that cover them, and are no later than `newest`.
  /// Returns whether it has: if any descriptor has nowhere to go, nothing changes.
  bool avoid_dropped(const Registry& registry, std::uint64_t newest);

 private:
  using Sides = std::pair<std::shared_ptr<Registered>, std::shared_ptr<Opened>>;
  struct Batch {
    std::vector<std::int64_t> ours;
    std::vector<std::int64_t> theirs;
    std::vector<std::int64_t> lengths;

    void add(const Sides& sides, std::uint64_t our_address, std::uint64_t their_address, std::uint64_t length);
    template <class AnySpan>
    AnySpan select(const AnySpan& whole, const std::vector<std::int64_t>& offsets) const;
  };

  std::map<Sides, Batch> batches_;
};

}  // namespace crossdock::nixl
