#include "bindings/nixl/descriptors.h"

#include <algorithm>
#include <functional>
#include <stdexcept>

namespace crossdock::nixl {
namespace {

Range range_of(const List& list, const Descriptor& descriptor) {
  return {list.segment, descriptor.device, descriptor.address, descriptor.length};
}

Range part_of(const Range& whole, std::int64_t offset, std::int64_t length) {
  return {whole.segment, whole.device, whole.base + static_cast<std::uint64_t>(offset),
          static_cast<std::uint64_t>(length)};
}

}  // namespace

void DescriptorGroups::Group::add(const RangePair& ranges, std::uint64_t local_address, std::uint64_t remote_address,
                                  std::uint64_t length) {
  local_offsets.push_back(static_cast<std::int64_t>(local_address - ranges.first->range.base));
  remote_offsets.push_back(static_cast<std::int64_t>(remote_address - ranges.second->range.base));
  lengths.push_back(static_cast<std::int64_t>(length));
}

template <class AnySpan>
AnySpan DescriptorGroups::Group::select(const AnySpan& whole, const std::vector<std::int64_t>& offsets) const {
  if (std::ranges::adjacent_find(lengths, std::not_equal_to()) != lengths.end())
    return whole.segments(offsets, lengths);
  return whole.blocks(offsets, {.size = static_cast<std::uint64_t>(lengths.front()), .stride = 1});
}

DescriptorGroups::DescriptorGroups(const Registry& registry, const List& local, const List& remote,
                                   const std::string& agent, bool to_itself) {
  if (local.descriptors.size() != remote.descriptors.size()) throw std::invalid_argument("the lists differ in length");
  using Handles = std::pair<const Metadata*, const Metadata*>;
  std::map<Handles, decltype(groups_)::iterator> known;
  auto last = known.end();
  for (std::size_t index = 0; index < local.descriptors.size(); ++index) {
    const Descriptor& ours = local.descriptors[index];
    const Descriptor& theirs = remote.descriptors[index];
    if (ours.length != theirs.length) throw std::invalid_argument("two descriptors of a pair differ in length");
    if (ours.length == 0) continue;
    const Handles handles(ours.metadata, theirs.metadata);
    if (last == known.end() || last->first != handles) last = known.find(handles);
    auto group = last == known.end() ? groups_.end() : last->second;
    if (last == known.end()) {
      RangePair ranges(registry.local_range(ours.metadata), registry.remote_range(theirs.metadata));
      const bool current = ranges.first && ranges.second;
      // A list may have been prepared before a deregistration, so look for another range that covers the descriptor.
      // Don't do that for another agent's memory, because an agent that was removed may have restarted since.
      if (!ranges.first) ranges.first = registry.local_range_covering(range_of(local, ours), registry.newest());
      if (!ranges.second && to_itself)
        ranges.second = registry.remote_range_covering(agent, range_of(remote, theirs), registry.newest());
      if (!ranges.first || !ranges.second) throw std::invalid_argument("a descriptor's memory isn't registered");
      group = groups_.try_emplace(ranges).first;
      if (current) last = known.emplace(handles, group).first;
    }
    group->second.add(group->first, ours.address, theirs.address, ours.length);
  }
}

std::pair<Span, RemoteSpan> DescriptorGroups::spans() const {
  std::vector<Span> here;
  std::vector<RemoteSpan> there;
  for (const auto& [ranges, group] : groups_) {
    here.push_back(group.select<Span>(ranges.first->region, group.local_offsets));
    there.push_back(group.select<RemoteSpan>(ranges.second->remote, group.remote_offsets));
  }
  return {Span::join(here), RemoteSpan::join(there)};
}

std::vector<std::shared_ptr<RemoteRange>> DescriptorGroups::targets() const {
  std::set<std::shared_ptr<RemoteRange>> found;
  for (const auto& [ranges, group] : groups_) found.insert(ranges.second);
  return {found.begin(), found.end()};
}

bool DescriptorGroups::replace_dropped_ranges(const Registry& registry, std::uint64_t newest) {
  const auto is_dropped = [](const auto& group) { return group.first.first->dropped || group.first.second->dropped; };
  if (std::ranges::none_of(groups_, is_dropped)) return false;
  std::map<RangePair, Group> moved;
  for (const auto& [before, group] : groups_) {
    const auto& [registered, opened] = before;
    RangePair ranges = before;
    for (std::size_t index = 0; index < group.lengths.size(); ++index) {
      const Range ours = part_of(registered->range, group.local_offsets[index], group.lengths[index]);
      const Range theirs = part_of(opened->range, group.remote_offsets[index], group.lengths[index]);
      if (ranges.first->dropped || !ranges.first->range.covers(ours))
        ranges.first = registry.local_range_covering(ours, newest);
      if (ranges.second->dropped || !ranges.second->range.covers(theirs)) {
        ranges.second = registry.remote_range_covering(opened->agent, theirs, newest);
        if (ranges.second && peer_of(ranges.second->remote) != peer_of(opened->remote)) return false;
      }
      if (!ranges.first || !ranges.second) return false;
      moved[ranges].add(ranges, ours.base, theirs.base, ours.length);
    }
  }
  groups_ = std::move(moved);
  return true;
}

}  // namespace crossdock::nixl
