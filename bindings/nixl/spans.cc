#include "bindings/nixl/spans.h"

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

void Plan::Batch::add(const Sides& sides, std::uint64_t our_address, std::uint64_t their_address,
                      std::uint64_t length) {
  ours.push_back(static_cast<std::int64_t>(our_address - sides.first->range.base));
  theirs.push_back(static_cast<std::int64_t>(their_address - sides.second->range.base));
  lengths.push_back(static_cast<std::int64_t>(length));
}

template <class AnySpan>
AnySpan Plan::Batch::select(const AnySpan& whole, const std::vector<std::int64_t>& offsets) const {
  if (std::ranges::adjacent_find(lengths, std::not_equal_to()) != lengths.end())
    return whole.segments(offsets, lengths);
  return whole.blocks(offsets, {.size = static_cast<std::uint64_t>(lengths.front()), .stride = 1});
}

Plan::Plan(const Registry& registry, const List& local, const List& remote, const std::string& agent, bool to_itself) {
  if (local.descriptors.size() != remote.descriptors.size()) throw std::invalid_argument("the lists differ in length");
  using Handles = std::pair<const Metadata*, const Metadata*>;
  std::map<Handles, decltype(batches_)::iterator> known;
  auto last = known.end();
  for (std::size_t index = 0; index < local.descriptors.size(); ++index) {
    const Descriptor& ours = local.descriptors[index];
    const Descriptor& theirs = remote.descriptors[index];
    if (ours.length != theirs.length) throw std::invalid_argument("two descriptors of a pair differ in length");
    if (ours.length == 0) continue;
    const Handles handles(ours.metadata, theirs.metadata);
    if (last == known.end() || last->first != handles) last = known.find(handles);
    auto batch = last == known.end() ? batches_.end() : last->second;
    if (last == known.end()) {
      Sides sides(registry.registered(ours.metadata), registry.opened(theirs.metadata));
      const bool current = sides.first && sides.second;
      // A list that was prepared before a deregistration. A peer that has been removed may have restarted since.
      if (!sides.first) sides.first = registry.registered_over(range_of(local, ours), registry.newest());
      if (!sides.second && to_itself)
        sides.second = registry.opened_over(agent, range_of(remote, theirs), registry.newest());
      if (!sides.first || !sides.second) throw std::invalid_argument("a descriptor's memory isn't registered");
      batch = batches_.try_emplace(sides).first;
      if (current) last = known.emplace(handles, batch).first;
    }
    batch->second.add(batch->first, ours.address, theirs.address, ours.length);
  }
}

std::pair<Span, RemoteSpan> Plan::spans() const {
  std::vector<Span> here;
  std::vector<RemoteSpan> there;
  for (const auto& [sides, batch] : batches_) {
    here.push_back(batch.select<Span>(sides.first->region, batch.ours));
    there.push_back(batch.select<RemoteSpan>(sides.second->remote, batch.theirs));
  }
  return {Span::join(here), RemoteSpan::join(there)};
}

std::vector<std::shared_ptr<Opened>> Plan::targets() const {
  std::set<std::shared_ptr<Opened>> found;
  for (const auto& [sides, batch] : batches_) found.insert(sides.second);
  return {found.begin(), found.end()};
}

bool Plan::avoid_dropped(const Registry& registry, std::uint64_t newest) {
  const auto is_dropped = [](const auto& batch) { return batch.first.first->dropped || batch.first.second->dropped; };
  if (std::ranges::none_of(batches_, is_dropped)) return false;
  std::map<Sides, Batch> moved;
  for (const auto& [before, batch] : batches_) {
    const auto& [registered, opened] = before;
    Sides sides = before;
    for (std::size_t index = 0; index < batch.lengths.size(); ++index) {
      const Range ours = part_of(registered->range, batch.ours[index], batch.lengths[index]);
      const Range theirs = part_of(opened->range, batch.theirs[index], batch.lengths[index]);
      if (sides.first->dropped || !sides.first->range.covers(ours))
        sides.first = registry.registered_over(ours, newest);
      if (sides.second->dropped || !sides.second->range.covers(theirs)) {
        sides.second = registry.opened_over(opened->agent, theirs, newest);
        if (sides.second && peer_of(sides.second->remote) != peer_of(opened->remote)) return false;
      }
      if (!sides.first || !sides.second) return false;
      moved[sides].add(sides, ours.base, theirs.base, ours.length);
    }
  }
  batches_ = std::move(moved);
  return true;
}

}  // namespace crossdock::nixl
