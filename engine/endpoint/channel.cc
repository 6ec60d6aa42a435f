// The methods of Channel. Each checks its arguments, and passes them to the ChannelState.

#include "crossdock/channel.h"

#include "crossdock/limits.h"
#include "engine/channel/source_keys.h"
#include "engine/channel/target_setup.h"
#include "engine/endpoint/endpoint_parts.h"
#include "engine/os/log.h"

namespace crossdock {
namespace {

EndpointParts& parts_of(const ChannelState& channel) { return *static_cast<EndpointParts*>(channel.keeper().get()); }

ChannelState& own(const std::shared_ptr<ChannelState>& channel) {
  if (!channel) throw std::invalid_argument("the channel has been moved from");
  channel->endpoint().require_own_process();
  return *channel;
}

template <class Source>
const Pattern& only_run(const BasicSpan<Source>& span, std::string_view what) {
  if (span.layout().runs() != 1) {
    throw std::invalid_argument(fmt::format("a channel's {} must be one run of bytes, and this span has {}", what,
                                            group_digits(span.layout().runs())));
  }
  return span.layout().patterns().front();
}

void require_words(std::uint64_t nbytes) {
  if (nbytes % sizeof(std::uint64_t) != 0) throw std::invalid_argument("a channel's counters are words of 8 bytes");
}

bool is_closed(RemoteState& remote) {
  const std::scoped_lock lock(remote.peer->mutex());
  return remote.closed;
}

}  // namespace

Channel Endpoint::channel(const ChannelOptions& options) {
  parts_->local().require_open();
  const auto state = std::make_shared<ChannelState>(parts_, parts_->local(), options);
  parts_->channels().add(state);
  return Channel(state);
}

Channel::~Channel() {
  try {
    if (state_ && state_->endpoint().inherited()) {
      // The locks and queue pairs are the parent's, so a forked child must never destroy the state.
      [[maybe_unused]] const auto* leaked = new std::shared_ptr(state_);  // NOLINT(clang-analyzer-*)
    } else if (state_) {                                                  // NOLINT(clang-analyzer-*)
      close();
    }
  } catch (const std::exception& error) {
    log(LogLevel::warning, error.what());
  }
}

Channel::SourceId Channel::add_source(const Span& memory) {
  ChannelState& channel = own(state_);
  channel.endpoint().require_open();
  const Place place = memory.sources()[only_run(memory, "source").tag]->place;
  parts_of(channel).regions().check(memory.sources(), false);
  const Place wanted = channel.options().place;
  if (place != wanted && !(place.kind == MemoryKind::pinned && wanted.kind == MemoryKind::host)) {
    throw std::invalid_argument(
        fmt::format("the source's memory is {}, and the channel's `place` is {}", place.name(), wanted.name()));
  }
  const std::scoped_lock lock(channel.setup_mutex());
  std::map<ChannelState::NicId, KeyTable> keys;
  for (const ChannelState::NicId& nic : channel.nics_in_use()) {
    if (!keys.contains(nic)) keys[nic] = source_keys(channel.endpoint(), *nic.first, nic.second, memory);
  }
  return channel.add_source(memory, keys);
}

Channel::TargetId Channel::add_target(const RemoteSpan& memory, const RemoteSpan& counters) {
  ChannelState& channel = own(state_);
  channel.endpoint().require_open();
  only_run(memory, "target");
  PeerState& peer = *remote_of(memory)->peer;
  if (&peer.context() != &channel.endpoint().context()) throw std::invalid_argument("the remote is another endpoint's");
  const bool counted = counters.nbytes() > 0;
  if (counted) {
    only_run(counters, "counters");
    require_words(counters.nbytes());
    if (counters.nbytes() / sizeof(std::uint64_t) > limits::kChannelCounters) {
      throw std::invalid_argument(
          fmt::format("a target may have at most {} counters", group_digits(limits::kChannelCounters)));
    }
    if (remote_of(counters)->peer.get() != &peer) {
      throw std::invalid_argument("a target's memory and its counters must belong to the same peer");
    }
  }
  std::unique_lock lock(channel.setup_mutex());
  const TargetId id = set_up_target(channel, PeerParts::of(peer).target_ends(), memory, counters);
  lock.unlock();
  // Whoever closed a remote meanwhile has not seen the target.
  if (is_closed(*remote_of(memory)) || (counted && is_closed(*remote_of(counters)))) {
    channel.remove_target(id);
    throw std::invalid_argument("the remote is closed");
  }
  return id;
}

void Channel::add_counters(const Span& words) {
  ChannelState& channel = own(state_);
  channel.endpoint().require_open();
  const Pattern& run = only_run(words, "counters");
  require_words(run.size);
  if (run.base % sizeof(std::uint64_t) != 0) throw std::invalid_argument("the counters are not aligned to 8 bytes");
  if (words.sources()[run.tag]->place.on_gpu()) {
    throw std::invalid_argument("counters must be in host memory; a kernel can wait on pinned memory");
  }
  EndpointParts& parts = parts_of(channel);
  parts.regions().check(words.sources(), true);
  if (parts.channels().counting(run.base, run.size, true)) {
    throw std::invalid_argument("some of those words are a channel's counters already");
  }
  channel.add_counters(words);
}

void Channel::remove_source(SourceId source) { own(state_).remove_source(source); }

void Channel::remove_target(TargetId target) { own(state_).remove_target(target); }

Channel::PostResult Channel::post(const Write& write) noexcept { return state_->post(write); }

void Channel::submit() noexcept { state_->submit(); }

std::size_t Channel::poll(std::span<Completion> out) noexcept { return state_->poll(out); }

int Channel::arm() { return own(state_).arm(); }

std::optional<Error> Channel::error(TargetId target) const { return own(state_).error(target); }

std::string Channel::path(TargetId target) const { return own(state_).path(target); }

void Channel::close() {
  if (!state_ || state_->endpoint().inherited()) return;
  state_->close({Fault::cancelled, "the channel was closed"}, {Fault::peer_lost, "it has closed its channel"});
}

}  // namespace crossdock
