#include "bindings/nixl/remote_agents.h"

#include "bindings/nixl/status.h"
#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock::nixl {

void RemoteAgents::RemoteAgent::collect() {
  for (; !in_flight.empty() && in_flight.front().first.done(); in_flight.pop_front()) {
    const auto& [transfer, length] = in_flight.front();
    in_flight_bytes -= length;
    if (const Error* error = transfer.error(); error && !loss) {
      loss.emplace(error->fault(), fmt::format("an earlier notification was lost: {}", error->what()));
    }
  }
}

void RemoteAgents::RemoteAgent::throw_loss() {
  collect();
  if (const auto error = std::exchange(loss, {})) throw Error(*error);
}

void RemoteAgents::add(const std::string& agent, const Remote& connection_ticket) {
  const std::scoped_lock lock(mutex_);
  mark_removed(agent);
  const auto [first, last] = removed_.equal_range(agent);
  const auto same = std::find_if(first, last, [&](const auto& old) {
    return peer_of(old.second.connection_ticket) == peer_of(connection_ticket);
  });
  if (same == last) {
    added_.emplace(agent, connection_ticket);
  } else {
    added_.insert(removed_.extract(same));
  }
}

bool RemoteAgents::has(const std::string& agent) const {
  const std::scoped_lock lock(mutex_);
  return added_.contains(agent);
}

void RemoteAgents::remove(const std::string& agent) {
  const std::scoped_lock lock(mutex_);
  mark_removed(agent);
  forget_idle();
}

void RemoteAgents::mark_removed(const std::string& agent) {
  if (auto node = added_.extract(agent)) removed_.insert(std::move(node));
}

RemoteAgents::RemoteAgent& RemoteAgents::find_checked(const std::string& agent) {
  const auto found = added_.find(agent);
  if (found == added_.end())
    throw std::invalid_argument(fmt::format("the agent {} has not been added", printable(agent)));
  found->second.throw_loss();
  return found->second;
}

Peer RemoteAgents::peer(const std::string& agent) {
  const std::scoped_lock lock(mutex_);
  return peer_of(find_checked(agent).connection_ticket);
}

void RemoteAgents::check(const std::string& agent) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = added_.find(agent); found != added_.end()) found->second.throw_loss();
}

void RemoteAgents::notify(Endpoint& endpoint, const std::string& agent, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  RemoteAgent& remote = find_checked(agent);
  if (remote.in_flight.size() >= limits::kQueuedNotifications ||
      remote.in_flight_bytes + message.size() > limits::kQueuedNotificationBytes) {
    throw Error(Fault::limit_exceeded, fmt::format("this notification was not sent: {} has yet to take {} earlier "
                                                   "ones, of {} bytes. Is it frozen, or not reading them?",
                                                   printable(agent), group_digits(remote.in_flight.size()),
                                                   group_digits(remote.in_flight_bytes)));
  }
  remote.in_flight.emplace_back(endpoint.notify_until_delivered(peer_of(remote.connection_ticket), message),
                                message.size());
  remote.in_flight_bytes += message.size();
}

void RemoteAgents::sweep() {
  const std::scoped_lock lock(mutex_);
  forget_idle();
}

void RemoteAgents::close() {
  const std::scoped_lock lock(mutex_);
  removed_.merge(added_);
  forget_idle();
}

void RemoteAgents::forget_idle() {
  for (auto at = removed_.begin(); at != removed_.end();) {
    RemoteAgent& remote = at->second;
    remote.collect();
    if (!remote.in_flight.empty()) {
      ++at;
      continue;
    }
    if (remote.loss) print(LogLevel::error, remote.loss->what());
    at = removed_.erase(at);
  }
}

}  // namespace crossdock::nixl
