#include "engine/ep/proxy.h"

#include <sched.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/ep/host/stages.h"
#include "engine/os/executor.h"
#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

// A kernel can't wake a thread, so the proxy of a GPU group polls. It spins for this long after each command, because
// within a forward pass the next command comes sooner.
constexpr Duration kSpin = 2ms;
constexpr Duration kDrainTimeout = 1s;
constexpr Duration kDrainTimeoutOnAbort = 200ms;
// The proxy sets this bit in the heartbeat word of a rank that it has masked. That rank reads the bit in the result of
// its next heartbeat, and so learns of the mask when it next waits, however late that is.
constexpr u64 kMaskedBit = u64{1} << 63;

u64 load_word(u64& word) { return std::atomic_ref(word).load(); }

std::size_t word_at(std::size_t array, int index) { return array + sizeof(u64) * static_cast<std::size_t>(index); }

/// The span of a message at offset `at` in a relay: its first `head_bytes`, and then the listed rows and their scales.
template <class AnySpan>
AnySpan message_span(const AnySpan& relay, std::int64_t at, const MessageHeader& header, std::int64_t head_bytes,
                     const std::vector<std::int64_t>& rows) {
  const auto blocks = [&](std::int64_t offset, int size) {
    return relay.blocks(rows,
                        {.size = static_cast<std::uint64_t>(size), .offset = static_cast<std::uint64_t>(at + offset)});
  };
  std::vector<AnySpan> parts = {
      relay.slice(static_cast<std::uint64_t>(at), static_cast<std::uint64_t>(at + head_bytes)),
      blocks(header.layout.rows_at, header.row_bytes)};
  if (header.scale_bytes > 0) parts.push_back(blocks(header.layout.scales_at, header.scale_bytes));
  return AnySpan::join(parts);
}

}  // namespace

/// Wakes the proxy when a transfer ends. It keeps the mailbox's memory alive, since a transfer may outlive the proxy.
class Proxy::Doorbell final : public Watcher {
 public:
  explicit Doorbell(Memory mailbox) : mailbox_(std::move(mailbox)) {}

  std::uint32_t& word() const { return static_cast<ProxyMailbox*>(mailbox_.data)->doorbell; }
  void ended() noexcept override { ring_doorbell(*static_cast<ProxyMailbox*>(mailbox_.data)); }

 private:
  Memory mailbox_;
};

Proxy::Proxy(Endpoint& endpoint, const Membership& membership)
    : endpoint_(endpoint),
      membership_(membership),
      layout_(*membership.layout),
      shape_(layout_.shape()),
      mailbox_(membership.own_mailbox()),
      relay_(membership.relay ? static_cast<char*>(membership.relay->memory().data) : nullptr),
      doorbell_(std::make_shared<Doorbell>(membership.mailbox->memory())),
      raised_flags_(membership.peers.size()),
      liveness_interval_(std::min<Duration>(Duration(shape_.timeout_ns) / 4, 200ms)),
      liveness_(raised_flags_.size()),
      transfer_errors_(raised_flags_.size()),
      thread_(os::start_thread("crossdock-proxy", [this] {
        try {
          run();
          announce_departure();
          drain();
        } catch (const std::exception& error) {
          log(LogLevel::error, fmt::format("the proxy of rank {} has stopped: {}", shape_.rank, error.what()));
        }
        ended_.set_value();
      })) {}

Proxy::~Proxy() {
  aborting_ = true;
  stopping_ = true;
  doorbell_->ended();
  thread_.join();
  // Cancel the transfers, or else the endpoint's close would wait for them.
  for (const InflightTransfer& inflight : inflight_) inflight.transfer.cancel();
  for (const Liveness& rank : liveness_) {
    if (rank.last_reply) rank.last_reply->cancel();
  }
}

void Proxy::finish(const Poll& poll) {
  stopping_ = true;
  doorbell_->ended();
  for (const std::future<void> ended = ended_.get_future(); ended.wait_for(kPollInterval) != std::future_status::ready;)
    poll();
}

void Proxy::run() {
  const bool polls = relay_ && membership_.arena->place().on_gpu();
  for (Instant last_command = Clock::now();;) {
    const std::uint32_t doorbell = std::atomic_ref(doorbell_->word()).load();
    const bool stopping = stopping_;
    const Instant now = Clock::now();
    if (poll_commands()) last_command = now;
    const bool completed = poll_completions();
    if (now >= next_liveness_check_ || stopping || !polls) publish_failures();
    if (now >= next_liveness_check_) check_liveness(now);
    const auto can_be_dropped = [this](const InflightTransfer& inflight) {
      return inflight.is_heartbeat || is_lost(inflight.rank);
    };
    if (stopping && (aborting_ || std::ranges::all_of(inflight_, can_be_dropped))) return;
    if (completed || (polls && now - last_command < kSpin)) {
      sched_yield();
    } else {
      os::futex_wait(&doorbell_->word(), doorbell,
                     polls ? poll_interval(std::min<Duration>(now - last_command, 1s)) : next_liveness_check_ - now);
    }
  }
}

void Proxy::drain() {
  std::vector<Transfer> last;
  for (const InflightTransfer& inflight : inflight_) {
    if (!is_lost(inflight.rank)) last.push_back(inflight.transfer);
  }
  for (const Instant began = Clock::now(); !wait_for(last, kPollInterval, false);) {
    if (Clock::now() - began >= (aborting_ ? kDrainTimeoutOnAbort : kDrainTimeout)) return;
  }
}

bool Proxy::poll_commands() {
  bool any = false;
  for (int buffer = 0; buffer < kBuffers; ++buffer) {
    const u64 command = load_word(mailbox_.commands[buffer]);
    if (command == std::exchange(last_commands_[static_cast<std::size_t>(buffer)], command)) continue;
    command % 2 == 0 ? send_tokens(buffer, command / 2) : send_sums(buffer, command / 2);
    any = true;
  }
  return any;
}

void Proxy::send_tokens(int buffer, u64 flag) {
  const std::int64_t from = layout_.outgoing_tokens_at(buffer);
  const MessageHeader header = TokenMessage(relay_ + from, shape_).header();
  const TokenMessage message(relay_ + from, header.layout);
  const int entries = header.tokens * header.top_k;
  std::vector<std::vector<std::int64_t>> by_node(static_cast<std::size_t>(shape_.nodes));
  for (int index = 0; index < entries; ++index) {
    const int expert = message.entries()[index].expert;
    if (expert < 0) continue;
    std::vector<std::int64_t>& tokens =
        by_node[static_cast<std::size_t>(layout_.node_of(expert / header.local_experts))];
    if (tokens.empty() || tokens.back() != index / header.top_k) tokens.push_back(index / header.top_k);
  }
  // Each rank starts with the node after its own, so that they don't all write to one node at once.
  for (int turn = 1; turn < shape_.nodes; ++turn) {
    const int node = (layout_.node_of(shape_.rank) + turn) % shape_.nodes;
    send_message(layout_.gateway(shape_.rank, node), from, layout_.incoming_tokens_at(shape_.rank, node, buffer),
                 header.layout.entries_at + entries * std::int64_t{sizeof(Entry)},
                 by_node[static_cast<std::size_t>(node)], buffer, flag);
  }
}

void Proxy::send_sums(int buffer, u64 flag) {
  const int here = layout_.node_of(shape_.rank);
  for (int turn = 1; turn < shape_.ranks; ++turn) {
    const int source = (shape_.rank + turn) % shape_.ranks;
    if (layout_.node_of(source) == here || layout_.gateway(source, here) != shape_.rank) continue;
    const std::int64_t from = layout_.outgoing_sums_at(source, here, buffer);
    const MessageHeader header = TokenMessage(relay_ + from, shape_).header();
    const TokenMessage message(relay_ + from, header.layout);
    std::vector<std::int64_t> rows;
    for (int token = 0; token < header.tokens; ++token) {
      for (auto bits = static_cast<unsigned>(message.row_masks()[token]); bits != 0; bits &= bits - 1) {
        rows.push_back(std::int64_t{token} * header.rows_per_token + std::countr_zero(bits));
      }
    }
    send_message(source, from, layout_.incoming_sums_at(source, here, buffer), sizeof(MessageHeader), rows, buffer,
                 flag);
  }
}

void Proxy::send_message(int rank, std::int64_t from, std::int64_t to, std::int64_t head_bytes,
                         const std::vector<std::int64_t>& rows, int buffer, u64 flag) {
  if (is_lost(rank)) return;
  const MessageHeader header = TokenMessage(relay_ + from, shape_).header();
  const Span source = message_span<Span>(*membership_.relay, from, header, head_bytes, rows);
  const RemoteSpan target = message_span<RemoteSpan>(*peer(rank).relay, to, header, head_bytes, rows);
  track({endpoint_.write(source, target), rank, buffer, flag});
  ++messages_sent_;
}

void Proxy::track(InflightTransfer inflight) { inflight_.emplace_back(std::move(inflight)).transfer.watch(doorbell_); }

bool Proxy::poll_completions() {
  bool any = false;
  for (auto at = inflight_.begin(); at != inflight_.end();) {
    if (!at->transfer.done()) {
      ++at;
      continue;
    }
    const InflightTransfer inflight = std::move(*at);
    at = inflight_.erase(at);
    any = true;
    if (const Error* error = inflight.transfer.error()) mark_gone(inflight.rank, *error);
    if (inflight.is_heartbeat && (inflight.transfer.value().value_or(0) & kMaskedBit) != 0) {
      std::atomic_ref(mailbox_.peer_failure).store(Failure{Failure::Cause::masked, shape_.rank, inflight.rank}.pack());
    }
    // The flag is raised only after the write has completed, and only if the rank still counts. Once a rank is masked,
    // later steps reuse the buffer without waiting for it, so its message may have been overwritten on the way.
    if (inflight.buffer < 0 || is_lost(inflight.rank)) continue;
    const u64 before =
        std::exchange(raised_flags_[static_cast<std::size_t>(inflight.rank)][static_cast<std::size_t>(inflight.buffer)],
                      inflight.flag);
    const std::size_t word = word_at(offsetof(Flags, ready), inflight.buffer * kMaxRanks + shape_.rank);
    track({endpoint_.fetch_add(peer(inflight.rank).relay->slice(word, word + sizeof(u64)), inflight.flag - before),
           inflight.rank});
  }
  return any;
}

void Proxy::announce_departure() {
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    if (can_notify(rank)) track({increment(rank, offsetof(ProxyMailbox, gone)), rank});
  }
}

void Proxy::publish_failures() {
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

void Proxy::check_liveness(Instant now) {
  next_liveness_check_ = now + liveness_interval_;
  const u64 slow_wait_time = load_word(mailbox_.slow_wait_time);
  const bool is_waiting = std::exchange(last_slow_wait_time_, slow_wait_time) != slow_wait_time;
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    if (peer(rank).flags_loan && !peer(rank).flags_loan->owner_lives()) mark_gone(rank, {Fault::peer_lost, ""});
    if (rank == shape_.rank || is_lost(rank)) continue;
    const bool wants_reply = read_heartbeats(rank);
    Liveness& liveness = liveness_[static_cast<std::size_t>(rank)];
    if (is_waiting) {
      ++liveness.unanswered;
      track({.transfer = increment(rank, offsetof(ProxyMailbox, heartbeats)), .rank = rank, .is_heartbeat = true});
    } else if (wants_reply) {
      // The reply isn't tracked. This rank isn't waiting for the other, so a reply that fails must not mark it as gone.
      if (liveness.last_reply && !liveness.last_reply->done()) continue;
      liveness.last_reply = increment(rank, offsetof(ProxyMailbox, heartbeat_replies));
    }
  }
}

bool Proxy::read_heartbeats(int rank) {
  Liveness& liveness = liveness_[static_cast<std::size_t>(rank)];
  const u64 heartbeats = load_word(mailbox_.heartbeats[rank]);
  const u64 heartbeat_replies = load_word(mailbox_.heartbeat_replies[rank]);
  const bool got_heartbeat = std::exchange(liveness.heartbeats, heartbeats) != heartbeats;
  if (std::exchange(liveness.heartbeat_replies, heartbeat_replies) != heartbeat_replies || got_heartbeat)
    liveness.unanswered = 0;
  // Call the rank silent a little before the timeout, since a wait begins some time before its first heartbeat.
  const bool silent = liveness.unanswered * liveness_interval_ >= Duration(shape_.timeout_ns) * 9 / 10;
  std::atomic_ref(mailbox_.silent[rank]).store(silent ? 1 : 0);
  return got_heartbeat;
}

RemoteSpan Proxy::mailbox_word(int rank, std::size_t offset) const {
  return peer(rank).mailbox.slice(offset, offset + sizeof(u64));
}

Transfer Proxy::increment(int rank, std::size_t array_offset) {
  return endpoint_.fetch_add(mailbox_word(rank, word_at(array_offset, shape_.rank)), 1);
}

bool Proxy::can_notify(int rank) const { return rank != shape_.rank && load_word(mailbox_.gone[rank]) == 0; }

void Proxy::mark_gone(int rank, const Error& why) {
  {
    const std::scoped_lock lock(mutex_);
    if (load_word(mailbox_.gone[rank]) == 0) transfer_errors_[static_cast<std::size_t>(rank)] = why.what();
  }
  std::atomic_ref(mailbox_.gone[rank]).fetch_or(why.fault() == Fault::timeout ? kUnreachable : 1);
}

bool Proxy::is_lost(int rank) const {
  const u64 failure = load_word(mailbox_.failure);
  const Failure unpacked = Failure::unpack(failure);
  const bool is_silent = failure != 0 && unpacked.cause == Failure::Cause::silent && unpacked.rank == rank;
  return is_silent || load_word(mailbox_.gone[rank]) != 0 || load_word(mailbox_.masked[rank]) != 0;
}

std::string Proxy::transfer_error(int rank) const {
  const std::scoped_lock lock(mutex_);
  return rank < std::ssize(transfer_errors_) ? transfer_errors_[static_cast<std::size_t>(rank)] : "";
}

}  // namespace crossdock::ep
