#include "bindings/nixl/spans.h"

#include <algorithm>
#include <functional>
#include <map>
#include <stdexcept>

namespace crossdock::nixl {
namespace {

/// The descriptors between one registration on each side.
struct Batch {
  std::vector<std::int64_t> ours;
  std::vector<std::int64_t> theirs;
  std::vector<std::int64_t> lengths;

  template <class AnySpan>
  AnySpan select(const AnySpan& whole, const std::vector<std::int64_t>& offsets) const {
    if (std::ranges::adjacent_find(lengths, std::not_equal_to()) != lengths.end())
      return whole.segments(offsets, lengths);
    return whole.blocks(offsets, {.size = static_cast<std::uint64_t>(lengths.front()), .stride = 1});
  }
};

}  // namespace

// Descriptors are unordered, so they are regrouped: a span costs by its parts, and hardly by its blocks.
std::pair<Span, RemoteSpan> spans_of(const List& local, const List& remote) {
  if (local.descriptors.size() != remote.descriptors.size()) throw std::invalid_argument("the lists differ in length");
  std::map<std::pair<const Registered*, const Opened*>, Batch> batches;
  auto batch = batches.end();
  for (std::size_t index = 0; index < local.descriptors.size(); ++index) {
    const Descriptor& ours = local.descriptors[index];
    const Descriptor& theirs = remote.descriptors[index];
    if (ours.length != theirs.length) throw std::invalid_argument("two descriptors of a pair differ in length");
    if (ours.length == 0) continue;
    if (!ours.metadata || !theirs.metadata || !ours.metadata->is_private || theirs.metadata->is_private) {
      throw std::invalid_argument("a descriptor's memory isn't registered");
    }
    const std::pair key(static_cast<const Registered*>(ours.metadata), static_cast<const Opened*>(theirs.metadata));
    if (batch == batches.end() || batch->first != key) batch = batches.try_emplace(key).first;
    batch->second.ours.push_back(static_cast<std::int64_t>(ours.address - key.first->base));
    batch->second.theirs.push_back(static_cast<std::int64_t>(theirs.address - key.second->base));
    batch->second.lengths.push_back(static_cast<std::int64_t>(ours.length));
  }

  std::vector<Span> here;
  std::vector<RemoteSpan> there;
  for (const auto& [key, found] : batches) {
    here.push_back(found.select<Span>(key.first->region, found.ours));
    there.push_back(found.select<RemoteSpan>(key.second->remote, found.theirs));
  }
  return {Span::join(here), RemoteSpan::join(there)};
}

}  // namespace crossdock::nixl
