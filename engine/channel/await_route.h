#pragma once

#include "engine/initiator/send_state.h"

namespace crossdock {

/// Returns the best route from `local` memory to a ticket, once it is settled. Throws if the ticket doesn't allow that
/// access, or the owner doesn't answer. The caller holds no lock.
std::shared_ptr<const TicketRoute> await_route(const LocalEndpoint& endpoint, SendState& send,
                                               const std::shared_ptr<RemoteState>& remote, Place local, Access wanted);

}  // namespace crossdock
