#include "bindings/nixl/contacts.h"

#include "bindings/nixl/status.h"
#include "crossdock/limits.h"
#include "engine/os/text.h"

namespace crossdock::nixl {

void Contacts::Contact::collect() {
  for (; !sending.empty() && sending.front().first.done(); sending.pop_front()) {
    const auto& [transfer, length] = sending.front();
    sending_bytes -= length;
    if (const Error* error = transfer.error(); error && !loss) {
      loss.emplace(error->fault(), fmt::format("an earlier notification was lost: {}", error->what()));
    }
  }
}

void Contacts::Contact::throw_loss() {
  collect();
  if (const auto error = std::exchange(loss, {})) throw Error(*error);
}

void Contacts::add(const std::string& agent, const Remote& introduction) {
  const std::scoped_lock lock(mutex_);
  retire(agent);
  const auto [first, last] = removed_.equal_range(agent);
  const auto same = std::find_if(
      first, last, [&](const auto& old) { return peer_of(old.second.introduction) == peer_of(introduction); });
  if (same == last) {
    added_.emplace(agent, introduction);
  } else {
    added_.insert(removed_.extract(same));
  }
}

bool Contacts::has(const std::string& agent) const {
  const std::scoped_lock lock(mutex_);
  return added_.contains(agent);
}

void Contacts::remove(const std::string& agent) {
  const std::scoped_lock lock(mutex_);
  retire(agent);
  forget_idle();
}

void Contacts::retire(const std::string& agent) {
  if (auto node = added_.extract(agent)) removed_.insert(std::move(node));
}

Contacts::Contact& Contacts::checked(const std::string& agent) {
  const auto found = added_.find(agent);
  if (found == added_.end())
    throw std::invalid_argument(fmt::format("the agent {} has not been added", printable(agent)));
  found->second.throw_loss();
  return found->second;
}

Peer Contacts::peer(const std::string& agent) {
  const std::scoped_lock lock(mutex_);
  return peer_of(checked(agent).introduction);
}

void Contacts::check(const std::string& agent) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = added_.find(agent); found != added_.end()) found->second.throw_loss();
}

void Contacts::notify(Endpoint& endpoint, const std::string& agent, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  Contact& contact = checked(agent);
  if (contact.sending.size() >= limits::kQueuedNotifications ||
      contact.sending_bytes + message.size() > limits::kQueuedNotificationBytes) {
    throw Error(Fault::limit_exceeded, fmt::format("this notification was not sent: {} has yet to take {} earlier "
                                                   "ones, of {} bytes. Is it frozen, or not reading them?",
                                                   printable(agent), group_digits(contact.sending.size()),
                                                   group_digits(contact.sending_bytes)));
  }
  contact.sending.emplace_back(endpoint.notify_until_delivered(peer_of(contact.introduction), message), message.size());
  contact.sending_bytes += message.size();
}

void Contacts::sweep() {
  const std::scoped_lock lock(mutex_);
  forget_idle();
}

void Contacts::close() {
  const std::scoped_lock lock(mutex_);
  removed_.merge(added_);
  forget_idle();
}

void Contacts::forget_idle() {
  for (auto at = removed_.begin(); at != removed_.end();) {
    Contact& contact = at->second;
    contact.collect();
    if (!contact.sending.empty()) {
      ++at;
      continue;
    }
    if (contact.loss) print(LogLevel::error, contact.loss->what());
    at = removed_.erase(at);
  }
}

}  // namespace crossdock::nixl
