#pragma once

// Turns NIXL's lists of descriptors into spans.

#include "bindings/nixl/registry.h"

namespace crossdock::nixl {

/// A request's descriptors, grouped by their local and remote ranges. NIXL promises no order among descriptors, and a
/// span is much cheaper as a few long lists of blocks than as many short ones.
class DescriptorGroups {
 public:
  /// Throws std::invalid_argument if the lists don't match, or name memory that isn't registered.
  DescriptorGroups(const Registry& registry, const List& local, const List& remote, const std::string& agent,
                   bool to_itself);

  /// Returns all of the descriptors, as the two sides of one transfer.
  std::pair<Span, RemoteSpan> spans() const;
  /// Returns the remote ranges, without repeats.
  std::vector<std::shared_ptr<RemoteRange>> targets() const;
  /// Moves descriptors from ranges that have been dropped to covering ranges whose serial is at most `newest`.
  /// Returns whether any moved. If some descriptor has no such range, nothing changes.
  bool replace_dropped_ranges(const Registry& registry, std::uint64_t newest);

 private:
  using RangePair = std::pair<std::shared_ptr<LocalRange>, std::shared_ptr<RemoteRange>>;
  struct Group {
    std::vector<std::int64_t> local_offsets;
    std::vector<std::int64_t> remote_offsets;
    std::vector<std::int64_t> lengths;

    void add(const RangePair& ranges, std::uint64_t local_address, std::uint64_t remote_address, std::uint64_t length);
    template <class AnySpan>
    AnySpan select(const AnySpan& whole, const std::vector<std::int64_t>& offsets) const;
  };

  std::map<RangePair, Group> groups_;
};

}  // namespace crossdock::nixl
