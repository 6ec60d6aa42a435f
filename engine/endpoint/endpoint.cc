// The methods of Endpoint that neither post a transfer nor deal in tickets.

#include "crossdock/endpoint.h"

#include "engine/endpoint/endpoint_list.h"
#include "engine/endpoint/endpoint_parts.h"
#include "engine/os/interruptible_wait.h"
#include "engine/os/log.h"

namespace crossdock {

Endpoint::Endpoint(const EndpointOptions& options) : parts_(EndpointParts::start(options)) { list_endpoint(*this); }

const std::string& Endpoint::name() const { return parts_->local().name(); }

const std::string& Endpoint::address() const { return parts_->local().address(); }

std::vector<std::string> Endpoint::transports() const { return parts_->local().backends().names(); }

Duration Endpoint::timeout() const { return parts_->local().settings().timeout; }

bool Endpoint::closed() const { return parts_->local().inherited() || parts_->local().closed(); }

Region Endpoint::register_memory(Memory memory) {
  parts_->local().require_open();
  return parts_->add_region(parts_->regions().adopt(std::move(memory)));
}

Region Endpoint::allocate(std::uint64_t nbytes, Place place) {
  parts_->local().require_open();
  return parts_->add_region(parts_->regions().allocate(nbytes, place));
}

Span Endpoint::borrow(Memory memory) {
  parts_->local().require_open();
  return span_of(parts_->regions().borrow(std::move(memory)));
}

std::vector<Notification> Endpoint::notifications(Duration timeout, std::string_view prefix) {
  parts_->local().require_open();
  std::vector<Notification> taken = parts_->notifications().take(timeout, prefix);
  // The caller may exit as soon as it has a notification, so the sender must have been told of its delivery by then.
  const PeerState* flushed = nullptr;
  for (const Notification& notification : taken) {
    PeerState& sender = *notification.peer.state();
    if (std::exchange(flushed, &sender) == &sender) continue;
    const std::scoped_lock lock(sender.mutex());
    PeerParts::of(sender).pairing().flush();
  }
  return taken;
}

Stats Endpoint::stats() const { return parts_->stats(); }

void Endpoint::close(std::optional<Duration> timeout) {
  if (!parts_->local().inherited()) parts_->close({timeout.value_or(this->timeout()), !timeout}, false);
}

void Endpoint::close_regardless(std::optional<Duration> timeout) noexcept {
  unlist_endpoint(*this);
  try {
    if (parts_->local().inherited()) return parts_->leak();
    const InterruptScope uninterrupted(nullptr);
    parts_->close({timeout.value_or(this->timeout()), true}, true);
  } catch (const std::exception& error) {
    log(LogLevel::warning, error.what());
  }
}

}  // namespace crossdock
