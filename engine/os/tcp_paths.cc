#include "engine/os/tcp_paths.h"

#include <algorithm>
#include <numeric>

namespace crossdock::os {
namespace {

// A connection within a data centre takes far less than this.
constexpr Duration kPauseBetweenAttempts = 50ms;
constexpr Duration kAvoidFailedPathFor = 10s;
// How long the other paths may still connect, once one has been refused.
constexpr Duration kGraceAfterRefusal = 500ms;

// Returns the address that has the longest prefix in common with `address`. Among equals, it counts on from `position`.
std::optional<std::size_t> most_similar(const Address& address, std::size_t position, std::span<const Address> others) {
  std::vector<std::size_t> best;
  int longest = 0;
  for (std::size_t index = 0; index < others.size(); ++index) {
    const int length = address.common_prefix_bytes(others[index]);
    if (length > longest) best.clear();
    if (length >= longest) best.push_back(index);
    longest = std::max(longest, length);
  }
  return best.empty() ? std::nullopt : std::optional(best[position % best.size()]);
}

}  // namespace

TcpPaths::TcpPaths(std::span<const Address> ours, std::vector<Address> theirs) {
  // A peer on another host may list an address that every host has, such as a loopback's. Here that is someone else's.
  const auto leads_here = [&](const Address& address) {
    return address.is_loopback() || std::ranges::count(ours, address.host(), &Address::host) > 0;
  };
  if (!std::ranges::all_of(theirs, leads_here)) std::erase_if(theirs, leads_here);

  if (ours.size() == 1) {
    for (const Address& destination : theirs) paths_.push_back({{}, destination});
  } else {
    std::set<std::pair<std::size_t, std::size_t>> pairs;
    for (std::size_t index = 0; index < theirs.size(); ++index) {
      if (const auto match = most_similar(theirs[index], index, ours)) pairs.emplace(*match, index);
    }
    for (std::size_t index = 0; index < ours.size(); ++index) {
      if (const auto match = most_similar(ours[index], index, theirs)) pairs.emplace(index, *match);
    }
    for (const auto& [source, destination] : pairs) paths_.push_back({ours[source], theirs[destination]});
  }
  if (paths_.empty()) {
    throw Error(Fault::no_route, "one side listens only on IPv4 addresses, and the other only on IPv6 addresses");
  }
  avoided_until_.resize(paths_.size());
}

std::vector<std::size_t> TcpPaths::next_order() {
  std::vector<std::size_t> order(paths_.size());
  std::iota(order.begin(), order.end(), 0);
  const std::scoped_lock lock(mutex_);
  const auto failed = std::stable_partition(
      order.begin(), order.end(), [this, now = Clock::now()](std::size_t path) { return avoided_until_[path] <= now; });
  const auto end = failed == order.begin() ? order.end() : failed;
  std::rotate(order.begin(), order.begin() + static_cast<std::ptrdiff_t>(turn_++) % (end - order.begin()), end);
  return order;
}

void TcpPaths::mark_failed(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  avoided_until_[index] = Clock::now() + kAvoidFailedPathFor;
}

void TcpPaths::mark_connected(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  connected_.insert(index);
}

bool TcpPaths::trusts_refusal(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  return connected_.empty() || connected_.contains(index);
}

// The caller takes a refusal to mean that the peer has ended, so no other error may hide one, and none may pass for
// one.
void PathRace::on_failure(std::size_t path, const SystemError& error) {
  paths_->mark_failed(path);
  next_attempt_ = {};
  if (give_up_ != kNever) return;
  if (error.number() != ECONNREFUSED) {
    failure_ = error;
  } else if (paths_->trusts_refusal(path)) {
    failure_ = error;
    give_up_ = Clock::now() + kGraceAfterRefusal;
  }
}

Fd PathRace::poll() {
  while (tried_ < order_.size() && Clock::now() >= next_attempt_) {
    const std::size_t path = order_[tried_++];
    try {
      attempts_.push_back({path, (*paths_)[path].dial()});
      next_attempt_ = Clock::now() + kPauseBetweenAttempts;
    } catch (const SystemError& error) {
      on_failure(path, error);
    }
  }
  for (auto attempt = attempts_.begin(); attempt != attempts_.end();) {
    try {
      if (is_connected(attempt->socket)) {
        for (auto slower = attempts_.begin(); slower != attempt; ++slower) paths_->mark_failed(slower->path);
        paths_->mark_connected(attempt->path);
        return std::move(attempt->socket);
      }
      ++attempt;
    } catch (const SystemError& error) {
      on_failure(attempt->path, error);
      attempt = attempts_.erase(attempt);
    }
  }
  if (tried_ == order_.size() && (attempts_.empty() || Clock::now() >= give_up_)) throw SystemError(failure_.value());
  return {};
}

}  // namespace crossdock::os
