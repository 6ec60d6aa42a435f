#include "bindings/nixl/registry.h"

#include "engine/os/system.h"

namespace crossdock::nixl {
namespace {

// The low bits of a handle tell the registrations of one range apart.
constexpr int kRepeatBits = 20;

Metadata* handle_of(std::uint64_t id, std::uint64_t repeat = 0) {
  return os::pointer<Metadata>(id << kRepeatBits | repeat % (1U << kRepeatBits));
}

std::uint64_t id_of(const Metadata* handle) { return os::address_of(handle) >> kRepeatBits; }

}  // namespace

// A range that is registered again keeps its region, because NIXL refuses metadata in which one range has two tickets.
Metadata* Registry::add(Endpoint& endpoint, const Range& range) {
  std::shared_ptr<LocalRange> made;
  if (Metadata* handle = add_handle(range, made)) return handle;
  // Registering GPU memory can take milliseconds, so the lock is not held meanwhile.
  const Place place =
      range.segment == Segment::vram ? Place{MemoryKind::cuda, static_cast<int>(range.device)} : Place{};
  const Region region = endpoint.register_memory({os::pointer(range.base), range.length, place});
  made = std::make_shared<LocalRange>(range, region, endpoint.export_span(region));
  Metadata* handle = add_handle(range, made);
  if (made) region.close();  // Another thread has registered the same range first.
  return handle;
}

Metadata* Registry::add_handle(const Range& range, std::shared_ptr<LocalRange>& made) {
  const std::scoped_lock lock(mutex_);
  auto known = entry_ids_.find(range);
  if (known == entry_ids_.end() || !entries_.at(known->second).registered) {
    if (!made) return nullptr;
    made->serial = ++serials_;
    known = entry_ids_.try_emplace(range, made->serial).first;
    Entry& entry = entries_[known->second];
    entry.range = range;
    entry.registered = std::move(made);
    open_entries_.add(range, known->second);
  }
  Entry& entry = entries_.at(known->second);
  Metadata* handle = handle_of(known->second, entry.issued++);
  entry.handles.insert(os::address_of(handle));
  ++entry.count;
  return handle;
}

std::vector<Region> Registry::remove(const Metadata* handle) {
  const std::scoped_lock lock(mutex_);
  std::vector<Region> closing;
  const std::uint64_t id = id_of(handle);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return closing;
  Entry& entry = found->second;
  entry.handles.erase(os::address_of(handle));
  if (entry.count > 0) --entry.count;
  if (entry.count > 0) return closing;
  // A range stays open while another covers it, since a peer may have only the smaller range's ticket.
  const Range range = entry.range;
  for (const std::uint64_t other : open_entries_.overlapping(range)) {
    if (other != id) close_if_unused(other, closing);
  }
  close_if_unused(id, closing);
  return closing;
}

bool Registry::is_covered(const Range& range) const {
  return std::ranges::any_of(open_entries_.overlapping(range), [&](std::uint64_t id) {
    const Entry& entry = entries_.at(id);
    return entry.count > 0 && entry.range.covers(range);
  });
}

void Registry::close_if_unused(std::uint64_t id, std::vector<Region>& closing) {
  Entry& entry = entries_.at(id);
  if (entry.count > 0) return;
  if (entry.registered) {
    if (is_covered(entry.range)) return;
    closing.push_back(entry.registered->region);
    entry.registered->dropped = true;
    entry.registered.reset();
    open_entries_.remove(entry.range, id);
  }
  if (!entry.handles.empty()) return;
  entry_ids_.erase(entry.range);
  entries_.erase(id);
}

std::shared_ptr<LocalRange> Registry::local_range(const Metadata* handle) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id_of(handle));
  return found == entries_.end() ? nullptr : found->second.registered;
}

Metadata* Registry::load(const std::string& agent, const Range& range, const Remote& remote) {
  const std::scoped_lock lock(mutex_);
  const std::uint64_t serial = ++serials_;
  targets_.emplace(serial, std::make_shared<RemoteRange>(range, remote, agent, serial));
  targets_by_agent_[agent].add(range, serial);
  return handle_of(serial);
}

void Registry::unload(const Metadata* handle) {
  // The node outlives the lock, because dropping a ticket may unmap the peer's memory.
  decltype(targets_)::node_type node;
  const std::scoped_lock lock(mutex_);
  node = targets_.extract(id_of(handle));
  if (!node) return;
  RemoteRange& target = *node.mapped();
  target.dropped = true;
  RangeIndex& index = targets_by_agent_.at(target.agent);
  index.remove(target.range, target.serial);
  if (index.empty()) targets_by_agent_.erase(target.agent);
}

std::shared_ptr<RemoteRange> Registry::remote_range(const Metadata* handle) const {
  const std::scoped_lock lock(mutex_);
  const auto found = targets_.find(id_of(handle));
  return found == targets_.end() ? nullptr : found->second;
}

std::shared_ptr<LocalRange> Registry::local_range_covering(const Range& range, std::uint64_t newest) const {
  const std::scoped_lock lock(mutex_);
  for (const std::uint64_t id : open_entries_.overlapping(range)) {
    const auto& found = entries_.at(id).registered;
    if (found->serial <= newest && found->range.covers(range)) return found;
  }
  return nullptr;
}

std::shared_ptr<RemoteRange> Registry::remote_range_covering(const std::string& agent, const Range& range,
                                                             std::uint64_t newest) const {
  const std::scoped_lock lock(mutex_);
  const auto index = targets_by_agent_.find(agent);
  if (index == targets_by_agent_.end()) return nullptr;
  for (const std::uint64_t id : index->second.overlapping(range)) {
    const auto& found = targets_.at(id);
    if (found->serial <= newest && !found->dropped && found->range.covers(range)) return found;
  }
  return nullptr;
}

bool Registry::has_overlap(const RemoteRange& target) const {
  const std::scoped_lock lock(mutex_);
  const auto index = targets_by_agent_.find(target.agent);
  return index != targets_by_agent_.end() && std::ranges::any_of(index->second.overlapping(target.range),
                                                                 [&](std::uint64_t id) { return id != target.serial; });
}

}  // namespace crossdock::nixl
