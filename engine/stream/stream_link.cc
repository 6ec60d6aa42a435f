#include "engine/stream/stream_link.h"

#include "engine/stream/probe_connection.h"

namespace crossdock {
namespace {

constexpr Duration kRedialPause = 20ms;
constexpr std::uint64_t kFirstSliceBytes = 64 << 10;
constexpr std::uint64_t kMinSliceBytes = 16 << 10;
// Replacing a connection discards its partly sent slices. On a lossy network, more replacements could starve them all.
constexpr unsigned kMaxReplacements = 2;
constexpr const char* kSilent = "its streams get no reply";

Error error_of(SliceStatus status) {
  if (status == SliceStatus::denied || status == SliceStatus::owner_gone)
    return invalid_ticket(status == SliceStatus::owner_gone);
  if (status == SliceStatus::out_of_range)
    return {Fault::access_denied, "the owner says that the range is not the ticket's"};
  if (status == SliceStatus::damaged) return {Fault::failed, "a compressed slice was damaged on its way"};
  return {Fault::failed, "the owner could not reach its own memory; its log says why"};
}

}  // namespace

std::unique_ptr<PeerLink> StreamBackend::make_link(LinkHost& host) { return std::make_unique<StreamLink>(host, *this); }

StreamLink::StreamLink(LinkHost& host, StreamBackend& backend)
    : PeerLink(host, backend.name(), backend.options().path),
      backend_(backend),
      allows_compression_(backend.options().may_compress && host.status().info->allows_compression),
      classes_{make_class(true), make_class(false)} {
  if (backend.options().may_stall) classes_[1].slice_bytes = kFirstSliceBytes;
}

StreamLink::TrafficClass StreamLink::make_class(bool express) {
  return {express,
          {.least = express ? 1 : backend_.options().bulk_streams,
           .most = express ? 0 : backend_.options().max_bulk_streams,
           .queue_depth = settings().queue_depth,
           .make_connection = [this, express](bool extra) {
             const ConnectionKind bulk = extra ? ConnectionKind::extra : ConnectionKind::bulk;
             return std::make_shared<ClientConnection>(*this, host_, backend_, express ? ConnectionKind::express : bulk,
                                                       redial_at_);
           }}};
}

Posted StreamLink::post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) {
  TrafficClass& traffic = classes_[class_of(*sub_transfer)];
  traffic.queue.push_back(sub_transfer->nbytes(), {sub_transfer, 0, sub_transfer->nbytes()});
  if (!host_.fenced()) return {};
  const ConnectionSlot& slot = traffic.connections.wake(sub_transfer->nbytes(), true);
  const bool alone = traffic.queue.size() == 1 && slot.sent.empty();
  return {.task = slot.connection, .start_here = may_copy && alone, .spin = traffic.express ? 200us : 0us};
}

void StreamLink::wake_for_queue(TrafficClass& traffic) {
  drop_ended(traffic);
  if (!traffic.queue.empty() && host_.fenced()) traffic.connections.wake(kMaxSliceBytes + 1, false);
}

void StreamLink::resume() {
  for (TrafficClass& traffic : classes_) wake_for_queue(traffic);
}

void StreamLink::drop_ended(TrafficClass& traffic) {
  while (!traffic.queue.empty() && traffic.queue.front().sub_transfer->guard->closed()) traffic.queue.pop_front();
}

Slice StreamLink::take_slice(TrafficClass& traffic, const ConnectionSlot& slot) {
  Slice& rest = traffic.queue.front();
  // The other items in the queue are taken to be as long as this one.
  const std::uint64_t allowed =
      traffic.connections.slice_bytes(slot, rest.sub_transfer->nbytes() * traffic.queue.size());
  const std::uint64_t max_bytes =
      rest.sub_transfer->remote.fit(rest.offset, std::min({rest.length, traffic.slice_bytes, allowed}), kMaxSliceRuns);
  Slice slice{rest.sub_transfer, rest.offset, rest.sub_transfer->uniform_length(rest.offset, max_bytes)};
  rest.offset += slice.length;
  rest.length -= slice.length;
  traffic.queue.charge_front(slice.length, rest.length == 0);
  return slice;
}

// Small transfers wait for the round trip, and not for their bytes.
bool StreamLink::may_compress(const SubTransfer& sub_transfer) const {
  return allows_compression_ && sub_transfer.may_compress && !classes_[class_of(sub_transfer)].express;
}

CompressionTrials* StreamLink::trials_for(const SubTransfer& sub_transfer) {
  if (!may_compress(sub_transfer) || settings().compress.has_value()) return nullptr;
  return sub_transfer.action == Action::write ? &write_trials_ : &read_trials_;
}

bool StreamLink::choose_compression(const Slice& slice) {
  CompressionTrials* trials = trials_for(*slice.sub_transfer);
  return trials ? trials->on_sent(Clock::now()) : may_compress(*slice.sub_transfer);
}

std::pair<StreamLink::TrafficClass*, ConnectionSlot*> StreamLink::find(const ClientConnection& connection) {
  for (TrafficClass& traffic : classes_) {
    if (ConnectionSlot* slot = traffic.connections.find(connection)) return {&traffic, slot};
  }
  return {};
}

std::vector<Slice> StreamLink::exchange(const ClientConnection& connection, const std::vector<SliceOutcome>& outcomes) {
  const auto [traffic, slot] = find(connection);
  if (!slot) return {};
  ConnectionSet& connections = traffic->connections;
  if (!outcomes.empty()) {
    const Instant now = Clock::now();
    for (const SliceOutcome& outcome : outcomes) {
      acknowledge(connections.finish_slice(*slot, outcome.saved_bytes, now, !traffic->queue.empty()), outcome, now);
    }
    traffic->last_reply = now;
    traffic->failures = 0;
    traffic->silent_from = kNever;
    adapt_slice_size(*traffic, now - std::exchange(slot->waiting_since, now));
  }

  std::vector<Slice> slices;
  for (drop_ended(*traffic); !traffic->queue.empty() && connections.has_room(*slot); drop_ended(*traffic)) {
    if (slices.size() == connections.batch()) break;
    Slice& slice = slices.emplace_back(take_slice(*traffic, *slot));
    slice.compressible = choose_compression(slice);
    connections.add_slice(*slot, slice);
  }
  if (connections.adjust(*slot, !traffic->queue.empty())) wake_for_queue(*traffic);
  return slices;
}

// A fabric delivers whole messages, and shows no progress while one is on its way. On a slow fabric the slices must
// therefore be small, or the connection would seem to have stalled.
void StreamLink::adapt_slice_size(TrafficClass& traffic, Duration wait) const {
  if (!backend_.options().may_stall || traffic.express) return;
  const Duration limit = stall_limit(settings()) / 10;
  if (wait > limit) traffic.slice_bytes = std::max(traffic.slice_bytes / 2, kMinSliceBytes);
  if (wait < limit / 4) traffic.slice_bytes = std::min(traffic.slice_bytes * 2, kMaxSliceBytes);
}

void StreamLink::uncount_stray(const SentSlice& sent) {
  if (sent.stray && --stray_writes_ == 0) host_.link_changed();
}

void StreamLink::acknowledge(const SentSlice& sent, const SliceOutcome& outcome, Instant now) {
  uncount_stray(sent);
  const SubTransfer& sub_transfer = *sent.slice.sub_transfer;
  const bool done = outcome.status == SliceStatus::done;
  if (CompressionTrials* trials = trials_for(sub_transfer))
    trials->on_reply({done ? sent.slice.length : 0, done ? outcome.saved_bytes : 0, sent.slice.compressible}, now);
  if (!done) return host_.failed(sub_transfer, error_of(outcome.status));
  if (outcome.saved_bytes > 0) host_.count_compression(transport(), sent.slice.length, outcome.saved_bytes);
  host_.completed(sub_transfer, sent.slice.length, 0);
}

void StreamLink::abandon(const SubTransfer& sub_transfer) {
  TrafficClass& traffic = classes_[class_of(sub_transfer)];
  drop_ended(traffic);
  if (sub_transfer.action != Action::write) return;
  for (ConnectionSlot& slot : traffic.connections.slots()) {
    for (SentSlice& sent : slot.sent) {
      if (sent.slice.sub_transfer.get() == &sub_transfer && !std::exchange(sent.stray, true)) ++stray_writes_;
    }
  }
}

Instant StreamLink::oldest_progress(const TrafficClass& traffic) {
  Instant oldest = kNever;
  for (const ConnectionSlot& slot : traffic.connections.slots()) {
    if (!slot.sent.empty()) oldest = std::min(oldest, slot.connection->last_progress());
  }
  return oldest;
}

bool StreamLink::is_still_silent(const TrafficClass& traffic) {
  return traffic.silent_from != kNever &&
         std::ranges::none_of(traffic.connections.slots(), [](const ConnectionSlot& slot) {
           return slot.connection && slot.connection->has_received();
         });
}

Instant StreamLink::last_progress(const SubTransfer& sub_transfer) const {
  const TrafficClass& traffic = classes_[class_of(sub_transfer)];
  if (is_still_silent(traffic)) return traffic.silent_from;
  const Instant oldest = oldest_progress(traffic);
  // If nothing is in flight, the sub-transfer is waiting for a fence, so replies to calls count as progress.
  return oldest == kNever ? std::max(traffic.last_reply, host_.status().last_reply) : oldest;
}

Instant StreamLink::progress_of_strays() const {
  Instant oldest = kNever;
  for (const TrafficClass& traffic : classes_) {
    for (const ConnectionSlot& slot : traffic.connections.slots()) {
      if (std::ranges::any_of(slot.sent, &SentSlice::stray))
        oldest = std::min(oldest, slot.connection->last_progress());
    }
  }
  return oldest;
}

bool StreamLink::may_replace(const TrafficClass& traffic) const {
  return !backend_.options().may_stall && traffic.failures < kMaxReplacements;
}

Instant StreamLink::silent_since() const {
  Instant oldest = kNever;
  for (const TrafficClass& traffic : classes_) {
    if (may_replace(traffic)) oldest = std::min(oldest, oldest_progress(traffic));
  }
  return oldest;
}

void StreamLink::replace_silent(Instant cutoff) {
  TrafficClass* failed = nullptr;
  for (TrafficClass& traffic : classes_) {
    if (!may_replace(traffic) || oldest_progress(traffic) >= cutoff) continue;
    if (!is_still_silent(traffic)) traffic.silent_from = oldest_progress(traffic);
    failed = &traffic;
  }
  if (failed) connections_failed(*failed, {Fault::timeout, kSilent});
}

bool StreamLink::interrupt() {
  if (probe_) std::exchange(probe_, nullptr)->stop();
  write_trials_.on_interrupted();
  read_trials_.on_interrupted();
  bool in_flight = false;
  for (TrafficClass& traffic : classes_) {
    for (ConnectionSlot& slot : traffic.connections.slots()) {
      for (; !slot.sent.empty(); slot.sent.pop_back()) {
        const SentSlice& sent = slot.sent.back();
        uncount_stray(sent);
        traffic.queue.push_front(sent.slice.sub_transfer->nbytes(), sent.slice);
        in_flight = true;
      }
      traffic.connections.close(slot);
    }
    traffic.queue.erase_if([](const Slice& slice) { return slice.sub_transfer->guard->closed(); });
  }
  return in_flight;
}

void StreamLink::connection_ended(const ClientConnection& connection, const Error& why) {
  const auto [traffic, slot] = find(connection);
  if (!slot) return;
  if (slot->sent.empty() && traffic->connections.is_extra(*slot)) {
    traffic->connections.on_extra_lost(*slot);
    wake_for_queue(*traffic);
  } else if (slot->sent.empty() && traffic->queue.empty()) {
    traffic->connections.close(*slot);
  } else {
    connections_failed(*traffic, why);
  }
}

void StreamLink::connections_failed(TrafficClass& failed, const Error& why) {
  peer().set_last_failure(why.what());
  redial_at_ = Clock::now() + kRedialPause;
  // A fence follows even if nothing was in flight, because its reply tells a dead peer from a broken connection.
  host_.interrupt_links(true);
  if (++failed.failures >= backend_.options().attempts || why.fault() == Fault::no_route) {
    backoff_.failed_in_use();
    go_down(why);
    for (TrafficClass& traffic : classes_) {
      for (const Slice& slice : traffic.queue.take_all()) {
        host_.reroute(*slice.sub_transfer, slice.offset, slice.length, traffic.last_reply);
      }
    }
  }
  host_.resume_links();
}

void StreamLink::progress(Instant now) {
  const Instant cutoff = now - stall_limit(settings());
  if (probe_ && probe_->last_progress() < cutoff) probe_ended(*probe_, Error(Fault::timeout, kSilent));
  if (outage() && !probe_ && backoff_.due(now) && host_.status().connected) {
    probe_ = std::make_shared<ProbeConnection>(*this, host_, backend_);
    probe_->wake();
  }
  if (!backend_.options().may_stall) return;
  for (TrafficClass& traffic : classes_) {
    if (oldest_progress(traffic) >= cutoff) continue;
    if (!traffic.express) traffic.slice_bytes = kMinSliceBytes;
    connections_failed(traffic, {Fault::timeout, kSilent});
  }
}

void StreamLink::probe_ended(const Connection& probe, const std::optional<Error>& why) {
  if (probe_.get() != &probe) return;
  std::exchange(probe_, nullptr)->stop();
  if (why) {
    backoff_.probe_failed(settings().timeout);
    go_down(*why);
  } else {
    for (TrafficClass& traffic : classes_) traffic.failures = 0;
    come_up();
  }
}

std::size_t StreamLink::connections() const {
  std::size_t count = 0;
  for (const TrafficClass& traffic : classes_) {
    for (const ConnectionSlot& slot : traffic.connections.slots()) count += slot.connection ? 1U : 0U;
  }
  return count;
}

}  // namespace crossdock
