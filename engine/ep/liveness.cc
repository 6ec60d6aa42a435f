#include "engine/ep/liveness.h"

#include <algorithm>
#include <utility>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

// The proxy sets this bit in the heartbeat word of a rank that it has masked. That rank reads the bit in the result of
// its next heartbeat, and so learns of the mask when it next waits, however late that is.
constexpr u64 kMaskedBit = u64{1} << 63;

u64 load_word(u64& word) { return std::atomic_ref(word).load(); }

}  // namespace

// A stuck rank sends its first heartbeat within two intervals, and its peers give it half of a timeout for that.
Liveness::Liveness(Endpoint& endpoint, const Membership& membership, std::shared_ptr<Doorbell> doorbell)
    : endpoint_(endpoint),
      membership_(membership),
      shape_(membership.layout->shape()),
      mailbox_(membership.own_mailbox()),
      doorbell_(std::move(doorbell)),
      interval_(std::min<Duration>(Duration(shape_.timeout_ns) / 8, 200ms)),
      heard_(membership.peers.size()),
      transfer_errors_(heard_.size()) {}

// The transfers are cancelled, or else the endpoint's close would wait for them.
Liveness::~Liveness() {
  for (const InflightAtomic& inflight : inflight_) inflight.transfer.cancel();
  for (const Heard& rank : heard_) {
    if (rank.last_reply) rank.last_reply->cancel();
  }
}

void Liveness::track(InflightAtomic inflight) { inflight_.emplace_back(std::move(inflight)).transfer.watch(doorbell_); }

bool Liveness::poll() {
  return 0 < inflight_.remove_if([this](const InflightAtomic& inflight) {
    if (!inflight.transfer.done()) return false;
    if (const Error* error = inflight.transfer.error()) mark_gone(inflight.rank, *error);
    if (inflight.is_heartbeat && (inflight.transfer.value().value_or(0) & kMaskedBit) != 0) on_masked_by(inflight.rank);
    return true;
  });
}

bool Liveness::has_news_in_flight() const {
  return std::ranges::any_of(
      inflight_, [this](const InflightAtomic& inflight) { return !inflight.is_heartbeat && !is_lost(inflight.rank); });
}

// A masked rank isn't told, since it would then mask this one in turn, and go on as if nothing had happened.
void Liveness::announce_departure() {
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    if (can_notify(rank) && load_word(mailbox_.masked[rank]) == 0)
      track({increment(rank, offsetof(ProxyMailbox, gone)), rank});
  }
}

void Liveness::publish_failures() {
  const u64 failure = load_word(mailbox_.failure);
  if (failure != 0 && !std::exchange(failure_published_, true)) {
    // Peers that mask failures go on without this rank. Any others must stop too, and for the same reason.
    if (shape_.mask_failures) announce_departure();
    for (int rank = 0; rank < shape_.ranks && !shape_.mask_failures; ++rank) {
      if (can_notify(rank))
        track({endpoint_.compare_swap(mailbox_word(rank, offsetof(ProxyMailbox, peer_failure)), 0, failure), rank});
    }
  }
  for (int rank = 0; rank < shape_.ranks && shape_.mask_failures; ++rank) {
    if (load_word(mailbox_.masked[rank]) == 0 ||
        (std::atomic_ref(mailbox_.heartbeats[rank]).fetch_or(kMaskedBit) & kMaskedBit) != 0)
      continue;
    log(LogLevel::warning,
        fmt::format("rank {} has masked rank {}, and goes on without its tokens and experts", shape_.rank, rank));
  }
}

void Liveness::check(Instant now, bool has_stepped) {
  next_check_ = now + interval_;
  const u64 slow_wait_time = load_word(mailbox_.slow_wait_time);
  const bool is_stuck = std::exchange(last_slow_wait_time_, slow_wait_time) != slow_wait_time && !has_stepped;
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    const std::optional<Loan>& loan = membership_.peer(rank).flags_loan;
    if (loan && !loan->owner_lives()) mark_gone(rank, {Fault::peer_lost, ""});
    if (rank == shape_.rank || is_lost(rank)) continue;
    const bool wants_reply = read_heartbeats(rank);
    Heard& heard = heard_[static_cast<std::size_t>(rank)];
    if (is_stuck) {
      ++heard.unanswered;
      ++heartbeats_sent_;
      track({.transfer = increment(rank, offsetof(ProxyMailbox, heartbeats)), .rank = rank, .is_heartbeat = true});
    } else if (wants_reply && (!heard.last_reply || heard.last_reply->done())) {
      // The reply isn't tracked. This rank isn't waiting for the other, so a reply that fails must not mark it as gone.
      ++heartbeats_sent_;
      heard.last_reply = increment(rank, offsetof(ProxyMailbox, heartbeat_replies));
    }
  }
}

bool Liveness::read_heartbeats(int rank) {
  Heard& heard = heard_[static_cast<std::size_t>(rank)];
  const u64 heartbeats = load_word(mailbox_.heartbeats[rank]);
  const u64 heartbeat_replies = load_word(mailbox_.heartbeat_replies[rank]);
  const bool got_heartbeat = std::exchange(heard.heartbeats, heartbeats) != heartbeats;
  if (std::exchange(heard.heartbeat_replies, heartbeat_replies) != heartbeat_replies || got_heartbeat)
    heard.unanswered = 0;
  // Call the rank silent a little before the timeout, since a wait begins some time before its first heartbeat.
  const bool silent = heard.unanswered * interval_ >= Duration(shape_.timeout_ns) * 9 / 10;
  std::atomic_ref(mailbox_.silent[rank]).store(silent ? 1 : 0);
  return got_heartbeat;
}

RemoteSpan Liveness::mailbox_word(int rank, std::size_t offset) const {
  return membership_.peer(rank).mailbox->slice(offset, offset + sizeof(u64));
}

Transfer Liveness::increment(int rank, std::size_t array_offset) {
  return endpoint_.fetch_add(mailbox_word(rank, array_offset + sizeof(u64) * static_cast<std::size_t>(shape_.rank)), 1);
}

bool Liveness::can_notify(int rank) const { return rank != shape_.rank && load_word(mailbox_.gone[rank]) == 0; }

void Liveness::on_masked_by(int rank) {
  std::atomic_ref(mailbox_.peer_failure).store(Failure{Failure::Cause::masked, shape_.rank, rank}.pack());
}

void Liveness::mark_gone(int rank, const Error& why) {
  // A peer announces its departure before it revokes its tickets, unless it has masked this rank.
  if (shape_.mask_failures && why.fault() == Fault::access_denied && !is_lost(rank)) on_masked_by(rank);
  {
    const std::scoped_lock lock(mutex_);
    if (load_word(mailbox_.gone[rank]) == 0) transfer_errors_[static_cast<std::size_t>(rank)] = why.what();
  }
  std::atomic_ref(mailbox_.gone[rank]).fetch_or(why.fault() == Fault::timeout ? kUnreachable : 1);
}

bool Liveness::is_lost(int rank) const {
  const u64 failure = load_word(mailbox_.failure);
  const Failure unpacked = Failure::unpack(failure);
  const bool is_silent = failure != 0 && unpacked.cause == Failure::Cause::silent && unpacked.rank == rank;
  return is_silent || load_word(mailbox_.gone[rank]) != 0 || load_word(mailbox_.masked[rank]) != 0;
}

std::string Liveness::transfer_error(int rank) const {
  const std::scoped_lock lock(mutex_);
  return rank < std::ssize(transfer_errors_) ? transfer_errors_[static_cast<std::size_t>(rank)] : "";
}

}  // namespace crossdock::ep
