#pragma once

#include <cstddef>

namespace crossdock::limits {

inline constexpr std::size_t kSegments = 1 << 22;     ///< In one span. A block counts once, whatever its axes.
inline constexpr std::size_t kAxes = 4;               ///< Of a block.
inline constexpr std::size_t kGridPoints = 1U << 31;  ///< In the blocks of one call.
inline constexpr std::size_t kNotificationBytes = 1 << 20;
inline constexpr std::size_t kQueuedNotifications = 1 << 16;      ///< Unread, from one peer.
inline constexpr std::size_t kQueuedNotificationBytes = 1 << 24;  ///< Unread, from one peer.
inline constexpr std::size_t kConnections = 1 << 14;              ///< Accepted by one endpoint.
inline constexpr std::size_t kHandshakes = 256;                   ///< Unfinished; the oldest is dropped.
inline constexpr std::size_t kTickets = 1 << 20;                  ///< Exported; and as many opened.
inline constexpr std::size_t kNameBytes = 255;
inline constexpr std::size_t kDescriptionBytes = 1 << 30;  ///< Of one span in a ticket.

}  // namespace crossdock::limits
