// The methods of ChannelState that add and remove sources, targets and counters.

#include "engine/channel/channel_state.h"

#include <algorithm>
#include <thread>

#include "crossdock/limits.h"

namespace crossdock {
namespace {

// A NIC can drop one write only by dropping its whole queue pair. So the writes that read a source get this long to end
// by themselves.
constexpr Duration kLongestWaitForSource = 500ms;
constexpr Duration kPauseBetweenPolls = 50us;

static_assert(limits::kChannelBlocks <= Gpu::kMaxBlocks);

ChannelOptions checked(const ChannelOptions& options) {
  if (options.depth == 0 || options.depth > limits::kChannelDepth) {
    throw std::invalid_argument(fmt::format("a channel's depth must be from 1 to {}", limits::kChannelDepth));
  }
  if (options.max_blocks == 0 || options.max_blocks > limits::kChannelBlocks) {
    throw std::invalid_argument(fmt::format("a channel's max_blocks must be from 1 to {}", limits::kChannelBlocks));
  }
  return options;
}

bool lies_in(const Span& span, const RegionState& region) {
  return span.sources()[span.layout().patterns().front().tag].get() == &region;
}

void require_open_region(const Span& span) {
  const auto& region = span.sources()[span.layout().patterns().front().tag];
  region->table->check(Span::Sources(region), false);
}

}  // namespace

ChannelState::ChannelState(std::shared_ptr<void> keeper, LocalEndpoint& endpoint, const ChannelOptions& options)
    : keeper_(std::move(keeper)),
      endpoint_(endpoint),
      options_(checked(options)),
      transfers_(wakeup_, std::bind_front(&ChannelState::on_write_ended, this)),
      gpu_(transfers_, endpoint.settings().timeout, std::bind_front(&ChannelState::on_write_ended, this),
           std::bind_front(&ChannelState::fail_target, this)) {}

void ChannelState::require_open() const {
  if (closed_) throw std::invalid_argument("the channel is closed");
}

ChannelState::Target& ChannelState::target_of(Channel::TargetId id) const {
  Target* target = targets_.find(id);
  if (!target) throw std::invalid_argument("the channel has no such target");
  return *target;
}

std::vector<ChannelState::NicId> ChannelState::nics_in_use() {
  const std::scoped_lock lock(mutex_);
  std::vector<NicId> nics;
  for (const Target* target : targets_.all()) {
    if (target->nic) nics.emplace_back(&target->nic->nics(), target->nic->nic());
  }
  return nics;
}

// Whoever closes a region marks it before taking the channel's lock, so one of the two sides sees the other.
Channel::SourceId ChannelState::add_source(const Span& memory, const std::map<NicId, KeyTable>& keys) {
  const std::scoped_lock lock(mutex_);
  require_open();
  require_open_region(memory);
  const Channel::SourceId id = sources_.add(std::make_unique<Source>(Source{.memory = memory})).id;
  for (const Target* target : targets_.all()) {
    if (target->nic) target->nic->set_source(id, keys.at({&target->nic->nics(), target->nic->nic()}));
  }
  return id;
}

std::vector<std::pair<Channel::SourceId, Span>> ChannelState::sources() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<Channel::SourceId, Span>> all;
  for (const Source* source : sources_.all()) {
    if (!source->removing) all.emplace_back(source->id, source->memory);
  }
  return all;
}

Channel::TargetId ChannelState::add_target(std::unique_ptr<Target>& target,
                                           const std::map<Channel::SourceId, KeyTable>& keys) {
  const std::scoped_lock lock(mutex_);
  require_open();
  for (const auto& [source, table] : keys) {
    if (sources_.find(source)) target->nic->set_source(source, table);
  }
  const std::size_t targets = targets_.all().size() + 1;
  busy_.reserve(targets);
  completions_.reserve(completions_.size() + targets * options_.depth);
  wakeup_->signal();  // The thread must arm the new queue pair before it sleeps again.
  return targets_.add(std::move(target)).id;
}

void ChannelState::add_counters(const Span& words) {
  const std::scoped_lock lock(mutex_);
  require_open();
  require_open_region(words);
  counters_.push_back(words);
}

std::uint64_t ChannelState::counter_bytes_in(std::uint64_t address, std::uint64_t nbytes) {
  const std::scoped_lock lock(mutex_);
  for (const Span& words : counters_) {
    const Pattern& run = words.layout().patterns().front();
    const std::uint64_t begin = std::max(address, run.base);
    const std::uint64_t end = std::min(address + nbytes, run.base + run.size);
    if (begin < end) return end - begin;
  }
  return 0;
}

void ChannelState::add_holder(const std::shared_ptr<TargetEnd>& end, NicReceiver* receiver) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error(Fault::peer_lost, "it has closed its channel");
  holders_.push_back({end, receiver});
  counters_changed_ = Clock::now();
  wakeup_->signal();
}

void ChannelState::remove_holder(const TargetEnd& end) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(holders_, &end, [](const Holder& holder) { return holder.end.get(); });
  if (found == holders_.end()) return;
  if (found->receiver) found->receiver->connection().disarm(*wakeup_);
  holders_.erase(found);
  wakeup_->signal();
}

std::optional<Error> ChannelState::error(Channel::TargetId id) {
  const std::scoped_lock lock(mutex_);
  const std::optional<Error>& error = target_of(id).error;
  return error ? std::optional(Error(error->fault(), error->what())) : std::nullopt;
}

std::string ChannelState::path(Channel::TargetId id) {
  const std::scoped_lock lock(mutex_);
  return std::string(target_of(id).path);
}

std::pair<std::unique_ptr<QueuePairs>, bool> ChannelState::release_target(Channel::TargetId id) {
  const std::scoped_lock lock(mutex_);
  Target* target = targets_.find(id);
  if (!target || !target->nic) return {};
  target->nic_stopped = true;
  target->nic->connection().disarm(*wakeup_);
  std::unique_ptr<QueuePairs> queue_pair = target->nic->release(completions_);
  wakeup_->signal();
  return {std::move(queue_pair), !target->nic->idle()};
}

void ChannelState::finish_target(Channel::TargetId id, const Error& why) {
  std::unique_ptr<NicSender> nic;  // It is destroyed outside the channel's lock, because that may deregister memory.
  const std::scoped_lock lock(mutex_);
  Target* target = targets_.find(id);
  if (!target) return;
  target->set_error(why);
  nic = std::move(target->nic);
  if (nic) nic->fail_all(target->error->fault(), completions_);
  std::erase(busy_, target);
  target->mapped.reset();
  target->spans.reset();
  target->end.reset();
  wakeup_->signal();
}

void ChannelState::cancel_writes(const WriteFilter& chosen) {
  for (;; std::this_thread::sleep_for(kPauseBetweenPolls)) {
    const std::scoped_lock lock(mutex_);
    gpu_.cancel_waiting(chosen);
    gpu_.progress();
    transfers_.request_cancel(chosen);
    transfers_.progress();
    wakeup_->signal();
    if (!gpu_.any_of(chosen) && !transfers_.any_of(chosen)) return;
  }
}

void ChannelState::cancel_target(Channel::TargetId id, const Error& why) {
  std::unique_lock lock(mutex_);
  Target* target = targets_.find(id);
  if (!target) return;
  target->set_error(why);
  const std::shared_ptr<TargetEnd> end = target->end;
  lock.unlock();
  if (end) end->stop_now(why);
  cancel_writes([id](const Channel::Write& write) { return write.target == id; });
}

void ChannelState::remove_target(Channel::TargetId id) {
  cancel_target(id, {Fault::cancelled, "the target was removed"});
  const std::scoped_lock lock(mutex_);
  targets_.take(id);
}

void ChannelState::remove_source(Channel::SourceId id) {
  const WriteFilter reads_source = [id](const Channel::Write& write) { return write.source == id; };
  std::vector<Channel::TargetId> readers;
  for (const Instant deadline = Clock::now() + kLongestWaitForSource;;
       std::this_thread::sleep_for(kPauseBetweenPolls)) {
    const std::scoped_lock lock(mutex_);
    Source* source = sources_.find(id);
    if (!source) return;
    source->removing = true;
    progress();
    wakeup_->signal();
    readers.clear();
    for (const Target* target : targets_.all()) {
      if (target->nic && target->nic->reads(id)) readers.push_back(target->id);
    }
    const bool unused = readers.empty() && !gpu_.any_of(reads_source) && !transfers_.any_of(reads_source);
    if (unused || Clock::now() >= deadline) break;
  }
  for (const Channel::TargetId reader : readers) {
    cancel_target(reader, {Fault::cancelled, "a source was removed or closed while a write to the target was stalled"});
  }
  cancel_writes(reads_source);

  const std::scoped_lock lock(mutex_);
  if (!sources_.take(id)) return;
  for (const Target* target : targets_.all()) {
    if (target->nic) target->nic->set_source(id, {});
  }
}

void ChannelState::on_region_closed(const RegionState& region) {
  std::unique_lock lock(mutex_);
  std::erase_if(counters_, [&](const Span& words) { return lies_in(words, region); });
  std::vector<Channel::SourceId> closed;
  for (const Source* source : sources_.all()) {
    if (lies_in(source->memory, region)) closed.push_back(source->id);
  }
  lock.unlock();
  for (const Channel::SourceId id : closed) remove_source(id);
}

void ChannelState::on_remote_closed(const RemoteState& remote) {
  std::unique_lock lock(mutex_);
  std::vector<Channel::TargetId> closed;
  for (const Target* target : targets_.all()) {
    if (std::ranges::count(target->remotes, &remote) > 0) closed.push_back(target->id);
  }
  lock.unlock();
  for (const Channel::TargetId id : closed) cancel_target(id, {Fault::cancelled, "its remote was closed"});
}

void ChannelState::close(const Error& why, const Error& told) {
  std::unique_lock lock(mutex_);
  closed_ = true;
  std::vector<Channel::TargetId> targets;
  for (const Target* target : targets_.all()) targets.push_back(target->id);
  const std::vector<Holder> holders = holders_;
  lock.unlock();
  for (const Holder& holder : holders) holder.end->stop(told);  // They then linger side by side.
  for (const Channel::TargetId id : targets) cancel_target(id, why);
  for (const Holder& holder : holders) holder.end->stop_now(told);

  lock.lock();
  for (const Source* source : sources_.all()) sources_.take(source->id);
  counters_.clear();
  wakeup_->signal();
}

}  // namespace crossdock
