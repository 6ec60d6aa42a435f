#include "engine/ep/roll_call.h"

#include <algorithm>

#include "engine/os/system.h"
#include "engine/os/text.h"
#include "engine/wire/codec.h"

namespace crossdock::ep {
namespace {

// A repeat finds out if its receiver has died. It also replaces a greeting that the receiver's last attempt has taken.
constexpr Duration kRepeatInterval = 250ms;
constexpr Duration kWaitForMessages = 2ms;
// A rank may spend a timeout on leaving, and another on mapping a peer's memory, before it gives its part.
constexpr int kTimeoutsForPart = 3;
constexpr std::string_view kAdviceToRepeat = "; repeat the call on every rank that is alive";

}  // namespace

RollCall::RollCall(Endpoint& endpoint, std::vector<std::optional<Peer>>& peers, int rank)
    : endpoint_(endpoint), peers_(peers), rank_(rank), others_(peers.size()) {
  other(rank_).attempt = os::random<std::uint64_t>() | 1;
  other(rank_).has_come = true;
}

RollCall::~RollCall() {
  for (const Transfer& transfer : superseded_) transfer.cancel();
  for (const Other& rank : others_) {
    if (rank.sending) rank.sending->cancel();
  }
}

std::vector<Transfer> RollCall::announce_close(Endpoint& endpoint, const std::vector<std::optional<Peer>>& peers) {
  std::vector<Transfer> transfers;
  for (const std::optional<Peer>& peer : peers) {
    if (peer) transfers.push_back(endpoint.notify(*peer, ""));
  }
  return transfers;
}

void RollCall::send(int rank) {
  Other& receiver = other(rank);
  if (!peers_[static_cast<std::size_t>(rank)]) {
    receiver.failure.emplace(Fault::peer_lost, "it has closed its group");
    return;
  }
  if (receiver.sending) superseded_.push_back(*receiver.sending);
  Writer out;
  out.put(rank_).put(other(rank_).attempt).put(receiver.attempt).put(round_).raw(other(rank_).parts.at(round_));
  receiver.sending = endpoint_.notify(*peers_[static_cast<std::size_t>(rank)], out.take());
}

void RollCall::receive(const Notification& notification) {
  if (notification.payload.empty()) {
    std::ranges::replace(peers_, std::optional(notification.peer), std::optional<Peer>());
    return;
  }
  Reader in(notification.payload);
  const int rank = in.get<int>();
  if (rank < 0 || rank >= size() || rank == rank_) throw Malformed("no such rank");
  Other& sender = other(rank);
  const auto attempt = in.get<std::uint64_t>();
  const bool is_current = in.get<std::uint64_t>() == other(rank_).attempt;
  const auto round = in.get<std::uint32_t>();
  if (round == 0 && round_ == 0) {
    sender.has_come = is_current;
    sender.parts = {{0, std::string(in.rest())}};
    if (std::ssize(sender.parts[0]) != size() + 1) throw Malformed("a greeting has the wrong length");
    if (std::exchange(sender.attempt, attempt) != attempt) send(rank);
  } else if (is_current && round >= std::max(round_, 1U) && round <= round_ + 1) {
    sender.parts[round] = in.rest();
  }
}

void RollCall::exchange_messages(const Poll& poll) {
  poll();
  const bool repeats = Clock::now() >= next_repeat_;
  if (repeats) next_repeat_ = Clock::now() + kRepeatInterval;
  for (int rank = 0; rank < size(); ++rank) {
    Other& them = other(rank);
    if (them.sending && them.sending->done()) {
      const Error* error = them.sending->error();
      them.answers = !error || error->fault() == Fault::limit_exceeded;
      them.failure = them.answers ? std::nullopt : std::optional(*error);
      them.sending.reset();
    }
    const bool is_awaited = round_ == 0 ? !them.has_come : them.has_come && !them.parts.contains(round_);
    if (repeats && is_awaited && !them.sending && !them.failure) send(rank);
  }
  for (const Notification& notification : endpoint_.notifications(kWaitForMessages)) receive(notification);
}

// A greeting has a byte for each rank that says whether it is masked, and then one that asks for a restart. A roster
// has each rank's attempt, or 0 if the rank is absent, and then whether to restart.
std::optional<std::string> RollCall::propose_roster(bool is_overdue) {
  const auto some_greeting_has = [this](int index) {
    return std::ranges::any_of(others_, [&](const Other& rank) {
      return rank.has_come && rank.parts.at(0)[static_cast<std::size_t>(index)] != 0;
    });
  };
  // The first rank to end its roll call ends everybody's, so that a late rank is either in all rosters or in none.
  for (const Other& rank : others_) {
    if (rank.parts.contains(1)) return rank.parts.at(1);
  }
  Writer out;
  bool restart = some_greeting_has(size());
  for (int rank = 0; rank < size(); ++rank) {
    const Other& them = other(rank);
    out.put(them.has_come ? them.attempt : 0);
    restart |= !them.has_come;
    if (them.has_come || them.failure || (is_overdue && some_greeting_has(rank))) continue;
    if (!is_overdue || !them.answers) return {};
    // The rank may be at work in a group that has masked this one, which must then not go on as a group of its own.
    throw Error(Fault::timeout, fmt::format("rank {} is alive and not masked, but has not made this call in time{}",
                                            rank, kAdviceToRepeat));
  }
  return out.flag(restart).take();
}

RollCall::Roster RollCall::take(const std::vector<bool>& masked, bool wants_restart, Duration patience,
                                const Poll& poll) {
  Writer greeting;
  for (const bool is_masked : masked) greeting.flag(is_masked);
  other(rank_).parts[0] = greeting.flag(wants_restart).take();

  std::optional<std::string> bytes;
  for (const Instant deadline = deadline_after(patience); !bytes;) {
    const bool is_overdue = Clock::now() >= deadline;
    exchange_messages(poll);
    bytes = propose_roster(is_overdue);
  }
  Reader in(*bytes);
  Roster roster;
  for (int rank = 0; rank < size(); ++rank) {
    const auto attempt = in.get<std::uint64_t>();
    if (rank == rank_ && attempt != other(rank).attempt) throw Malformed("a roster leaves out its receiver");
    other(rank).attempt = attempt;
    other(rank).has_come = attempt != 0;
    roster.absent.push_back(attempt == 0);
  }
  roster.restart = in.flag();
  in.finish();
  if (std::ranges::count(all_gather(*bytes, poll), *bytes) != size())
    throw Error(Fault::failed, fmt::format("the ranks disagree on which of them are there{}", kAdviceToRepeat));
  return roster;
}

std::vector<std::string> RollCall::all_gather(const std::string& ours, const Poll& poll) {
  other(rank_).parts[++round_] = ours;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_ || !other(rank).has_come) continue;
    other(rank).failure.reset();
    send(rank);
  }
  const Instant began = Clock::now();
  next_repeat_ = began + kRepeatInterval;
  std::vector<std::string> all(others_.size(), ours);
  for (int rank = 0; rank < size(); ++rank) {
    const Other& them = other(rank);
    if (!them.has_come) continue;
    // This rank's own part must have been delivered too, since the end of the attempt cancels what has not.
    while (!them.parts.contains(round_) || them.sending) {
      const bool is_overdue = (Clock::now() - began) / kTimeoutsForPart > endpoint_.timeout();
      exchange_messages(poll);
      if (them.parts.contains(round_) || (!them.failure && !is_overdue)) continue;
      throw Error(them.failure ? them.failure->fault() : Fault::timeout,
                  fmt::format("rank {} has dropped out during this call{}", rank, kAdviceToRepeat));
    }
    all[static_cast<std::size_t>(rank)] = them.parts.at(round_);
  }
  return all;
}

}  // namespace crossdock::ep
