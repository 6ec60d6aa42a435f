#pragma once

#include <cstdint>

namespace crossdock {

/// Names one ticket of one endpoint. The high bits are a serial number that is never reused, and the low bits are the
/// ticket's slot in the control page. Zero means no ticket.
enum class TicketId : std::uint64_t {};

}  // namespace crossdock
