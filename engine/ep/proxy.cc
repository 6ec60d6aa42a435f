#include "engine/ep/proxy.h"

#include <sched.h>

#include <bit>

#include "engine/ep/launch.h"
#include "engine/os/executor.h"
#include "engine/os/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::ep {
namespace {

// A GPU can't wake a thread. Within a forward pass, the next command comes sooner than this.
constexpr Duration kSpin = 2ms;
constexpr Duration kPatienceForFarewell = 1s;
constexpr Duration kHurriedFarewell = 200ms;
// Set in the pulses of a rank that is masked here. It finds out when it next waits, however late that is.
constexpr Word kMasked = Word{1} << 63;

Word load(Word& word) { return std::atomic_ref(word).load(); }

std::size_t word_at(std::size_t array, int index) { return array + sizeof(Word) * static_cast<std::size_t>(index); }

template <class AnySpan>
AnySpan parts_of(const AnySpan& relay, std::int64_t at, const Header& header, std::int64_t head_bytes,
                 const std::vector<std::int64_t>& tokens) {
  const auto rows = [&](std::int64_t offset, int size) {
    return relay.blocks(tokens,
                        {.size = static_cast<std::uint64_t>(size), .offset = static_cast<std::uint64_t>(at + offset)});
  };
  std::vector<AnySpan> parts = {
      relay.slice(static_cast<std::uint64_t>(at), static_cast<std::uint64_t>(at + head_bytes)),
      rows(header.parts.rows_at, header.row_bytes)};
  if (header.scale_bytes > 0) parts.push_back(rows(header.parts.scales_at, header.scale_bytes));
  return AnySpan::join(parts);
}

}  // namespace

class Proxy::Bell final : public Watcher {
 public:
  explicit Bell(Memory desk) : desk_(std::move(desk)) {}

  std::uint32_t& word() const { return static_cast<Desk*>(desk_.data)->doorbell; }
  void ended() noexcept override { ring_doorbell(*static_cast<Desk*>(desk_.data)); }

 private:
  Memory desk_;
};

Proxy::Proxy(Endpoint& endpoint, const Membership& membership)
    : endpoint_(endpoint),
      membership_(membership),
      geometry_(*membership.geometry),
      shape_(geometry_.shape()),
      desk_(membership.own_desk()),
      relay_(membership.relay ? static_cast<char*>(membership.relay->memory().data) : nullptr),
      bell_(std::make_shared<Bell>(membership.desk->memory())),
      raised_(membership.members.size()),
      watch_interval_(std::min<Duration>(Duration(shape_.timeout_ns) / 4, 200ms)),
      liveness_(raised_.size()),
      troubles_(raised_.size()),
      thread_(os::start_thread("crossdock-proxy", [this] {
        try {
          live();
          say_farewell();
        } catch (const std::exception& error) {
          log(LogLevel::error, fmt::format("the proxy of rank {} has stopped: {}", shape_.rank, error.what()));
        }
        ended_.set_value();
      })) {}

Proxy::~Proxy() {
  hurrying_ = true;
  stopping_ = true;
  bell_->ended();
  thread_.join();
  // The endpoint's close would wait for a transfer that is only dropped.
  for (const Flight& flight : flights_) flight.transfer.cancel();
  for (const Liveness& rank : liveness_) {
    if (rank.answer) rank.answer->cancel();
  }
}

void Proxy::finish(const Poll& poll) {
  stopping_ = true;
  bell_->ended();
  for (const std::future<void> ended = ended_.get_future(); ended.wait_for(kPollInterval) != std::future_status::ready;)
    poll();
}

void Proxy::live() {
  const bool polls = relay_ && membership_.arena->place().on_gpu();
  for (Instant last_command = Clock::now();;) {
    const std::uint32_t rings = std::atomic_ref(bell_->word()).load();
    const bool stopping = stopping_;
    const Instant now = Clock::now();
    if (obey()) last_command = now;
    const bool landed = land();
    if (now >= next_watch_ || stopping || !polls) spread_news();
    if (now >= next_watch_) watch_peers(now);
    const auto is_moot = [this](const Flight& flight) { return flight.is_pulse || is_lost(flight.rank); };
    if (stopping && (hurrying_ || std::ranges::all_of(flights_, is_moot))) return;
    if (landed || (polls && now - last_command < kSpin)) {
      sched_yield();
    } else {
      os::futex_wait(&bell_->word(), rings,
                     polls ? poll_interval(std::min<Duration>(now - last_command, 1s)) : next_watch_ - now);
    }
  }
}

void Proxy::say_farewell() {
  for (int rank = 0; rank < shape_.ranks; ++rank) tell(rank, word_at(offsetof(Desk, gone), shape_.rank), 1, true);
  std::vector<Transfer> last;
  for (const Flight& flight : flights_) {
    if (!is_lost(flight.rank)) last.push_back(flight.transfer);
  }
  for (const Instant began = Clock::now(); !wait_for(last, kPollInterval, false);) {
    if (Clock::now() - began >= (hurrying_ ? kHurriedFarewell : kPatienceForFarewell)) return;
  }
}

bool Proxy::obey() {
  bool any = false;
  for (int slot = 0; slot < kSlots; ++slot) {
    const Word command = load(desk_.commands[slot]);
    if (command == std::exchange(obeyed_[static_cast<std::size_t>(slot)], command)) continue;
    command % 2 == 0 ? send_tokens(slot, command / 2) : send_sums(slot, command / 2);
    any = true;
  }
  return any;
}

void Proxy::send_tokens(int slot, Word flag) {
  const std::int64_t from = geometry_.far_parcel_at(slot);
  const Header header = Parcel(relay_ + from, shape_).header();
  const Parcel parcel(relay_ + from, header.parts);
  const int entries = header.tokens * header.top_k;
  std::vector<std::vector<std::int64_t>> by_node(static_cast<std::size_t>(shape_.nodes));
  for (int index = 0; index < entries; ++index) {
    const int expert = parcel.entries()[index].expert;
    if (expert < 0) continue;
    std::vector<std::int64_t>& tokens =
        by_node[static_cast<std::size_t>(geometry_.node_of(expert / header.local_experts))];
    if (tokens.empty() || tokens.back() != index / header.top_k) tokens.push_back(index / header.top_k);
  }
  // Each rank starts with its next neighbour, so that all don't crowd one node.
  for (int turn = 1; turn < shape_.nodes; ++turn) {
    const int node = (geometry_.node_of(shape_.rank) + turn) % shape_.nodes;
    send(geometry_.gateway(shape_.rank, node), from, geometry_.parcel_at(shape_.rank, node, slot),
         header.parts.entries_at + entries * std::int64_t{sizeof(Entry)}, by_node[static_cast<std::size_t>(node)], slot,
         flag);
  }
}

void Proxy::send_sums(int slot, Word flag) {
  const int here = geometry_.node_of(shape_.rank);
  for (int turn = 1; turn < shape_.ranks; ++turn) {
    const int source = (shape_.rank + turn) % shape_.ranks;
    if (geometry_.node_of(source) == here || geometry_.gateway(source, here) != shape_.rank) continue;
    const std::int64_t from = geometry_.answer_at(source, here, slot);
    const Header header = Parcel(relay_ + from, shape_).header();
    const Parcel parcel(relay_ + from, header.parts);
    std::vector<std::int64_t> tokens;
    for (int token = 0; token < header.tokens; ++token) {
      for (auto bits = static_cast<unsigned>(parcel.marks()[token]); bits != 0; bits &= bits - 1) {
        tokens.push_back(std::int64_t{token} * header.rows_a_token + std::countr_zero(bits));
      }
    }
    send(source, from, geometry_.reply_at(source, here, slot), sizeof(Header), tokens, slot, flag);
  }
}

void Proxy::send(int rank, std::int64_t from, std::int64_t to, std::int64_t head_bytes,
                 const std::vector<std::int64_t>& tokens, int slot, Word flag) {
  if (is_lost(rank)) return;
  const Header header = Parcel(relay_ + from, shape_).header();
  const Span source = parts_of<Span>(*membership_.relay, from, header, head_bytes, tokens);
  const RemoteSpan target = parts_of<RemoteSpan>(*member(rank).relay, to, header, head_bytes, tokens);
  track({endpoint_.write(source, target), rank, slot, flag});
  ++commands_;
}

void Proxy::track(Flight flight) { flights_.emplace_back(std::move(flight)).transfer.watch(bell_); }

bool Proxy::land() {
  bool any = false;
  for (auto at = flights_.begin(); at != flights_.end();) {
    if (!at->transfer.done()) {
      ++at;
      continue;
    }
    const Flight flight = std::move(*at);
    at = flights_.erase(at);
    any = true;
    if (const Error* error = flight.transfer.error()) give_up(flight.rank, *error);
    if (flight.is_pulse && (flight.transfer.value().value_or(0) & kMasked) != 0) {
      std::atomic_ref(desk_.alarm).store(Failure{Failure::Cause::masked, shape_.rank, flight.rank}.word());
    }
    // The flag doesn't ride on the write: once its rank is masked, the parcel may have been overwritten on its way.
    if (flight.slot < 0 || is_lost(flight.rank)) continue;
    const Word before = std::exchange(
        raised_[static_cast<std::size_t>(flight.rank)][static_cast<std::size_t>(flight.slot)], flight.flag);
    const std::size_t word = word_at(offsetof(Flags, sent), flight.slot * kMaxRanks + shape_.rank);
    track({endpoint_.fetch_add(member(flight.rank).relay->slice(word, word + sizeof(Word)), flight.flag - before),
           flight.rank});
  }
  return any;
}

void Proxy::tell(int rank, std::size_t offset, Word value, bool adds) {
  if (rank == shape_.rank || load(desk_.gone[rank]) != 0) return;
  const RemoteSpan word = member(rank).desk.slice(offset, offset + sizeof(Word));
  track({adds ? endpoint_.fetch_add(word, value) : endpoint_.compare_swap(word, 0, value), rank});
}

void Proxy::spread_news() {
  const Word failure = load(desk_.failure);
  const bool is_news = failure != 0 && !std::exchange(told_failure_, true);
  for (int rank = 0; rank < shape_.ranks && (is_news || shape_.masks); ++rank) {
    if (is_news && shape_.masks) tell(rank, word_at(offsetof(Desk, gone), shape_.rank), 1, true);
    if (is_news && !shape_.masks) tell(rank, offsetof(Desk, alarm), failure, false);
    if (load(desk_.masked[rank]) == 0 || (std::atomic_ref(desk_.pulses[rank]).fetch_or(kMasked) & kMasked) != 0)
      continue;
    log(LogLevel::warning,
        fmt::format("rank {} has masked rank {}, and goes on without its tokens and experts", shape_.rank, rank));
  }
}

void Proxy::watch_peers(Instant now) {
  next_watch_ = now + watch_interval_;
  const Word waiting = load(desk_.waiting);
  const bool held_up = std::exchange(last_waiting_, waiting) != waiting;
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    if (member(rank).flags_loan && !member(rank).flags_loan->owner_lives()) give_up(rank, {Fault::peer_lost, ""});
    if (rank == shape_.rank || is_lost(rank)) continue;
    const bool asks = listen_to(rank);
    Liveness& liveness = liveness_[static_cast<std::size_t>(rank)];
    if (held_up) {
      ++liveness.unanswered;
      track({.transfer = endpoint_.fetch_add(own_word_at(rank, offsetof(Desk, pulses)), 1),
             .rank = rank,
             .is_pulse = true});
    } else if (asks) {
      // A heartbeat that fails is no verdict on that rank, since this one isn't waiting for it.
      if (liveness.answer && !liveness.answer->done()) continue;
      liveness.answer = endpoint_.fetch_add(own_word_at(rank, offsetof(Desk, heartbeats)), 1);
    }
  }
}

bool Proxy::listen_to(int rank) {
  Liveness& liveness = liveness_[static_cast<std::size_t>(rank)];
  const Word pulses = load(desk_.pulses[rank]);
  const Word heartbeats = load(desk_.heartbeats[rank]);
  const bool pulsed = std::exchange(liveness.pulses, pulses) != pulses;
  if (std::exchange(liveness.heartbeats, heartbeats) != heartbeats || pulsed) liveness.unanswered = 0;
  // A little early, since a wait has begun before its first pulse.
  const bool silent = liveness.unanswered * watch_interval_ >= Duration(shape_.timeout_ns) * 9 / 10;
  std::atomic_ref(desk_.silent[rank]).store(silent ? 1 : 0);
  return pulsed;
}

RemoteSpan Proxy::own_word_at(int rank, std::size_t array) const {
  const std::size_t word = word_at(array, shape_.rank);
  return member(rank).desk.slice(word, word + sizeof(Word));
}

void Proxy::give_up(int rank, const Error& why) {
  {
    const std::scoped_lock lock(mutex_);
    if (load(desk_.gone[rank]) == 0) troubles_[static_cast<std::size_t>(rank)] = why.what();
  }
  std::atomic_ref(desk_.gone[rank]).fetch_or(why.fault() == Fault::timeout ? kUnreachable : 1);
}

bool Proxy::is_lost(int rank) const {
  const Word failure = load(desk_.failure);
  const Failure cause = Failure::of(failure);
  const bool is_silent = failure != 0 && cause.cause == Failure::Cause::silent && cause.culprit == rank;
  return is_silent || load(desk_.gone[rank]) != 0 || load(desk_.masked[rank]) != 0;
}

std::string Proxy::trouble_with(int rank) const {
  const std::scoped_lock lock(mutex_);
  return rank < std::ssize(troubles_) ? troubles_[static_cast<std::size_t>(rank)] : "";
}

}  // namespace crossdock::ep
