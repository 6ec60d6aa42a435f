#pragma once

// The limits that the engine enforces on spans, notifications, connections, tickets and channels.

#include <cstddef>

namespace crossdock::limits {

/// Segments in one span. A block counts once, whatever its axes.
inline constexpr std::size_t kSegments = 1 << 22;
inline constexpr std::size_t kAxes = 4;               ///< Axes of one block.
inline constexpr std::size_t kGridPoints = 1U << 31;  ///< Runs in the blocks of one call.
inline constexpr std::size_t kNotificationBytes = 1 << 20;
inline constexpr std::size_t kQueuedNotifications = 1 << 16;      ///< Unread notifications from one peer.
inline constexpr std::size_t kQueuedNotificationBytes = 1 << 24;  ///< The bytes of those notifications.
inline constexpr std::size_t kConnections = 1 << 14;              ///< Connections that one endpoint accepts.
inline constexpr std::size_t kHandshakes = 256;   ///< Unfinished handshakes. Beyond this, the oldest is dropped.
inline constexpr std::size_t kTickets = 1 << 20;  ///< Tickets that an endpoint has exported. It may open as many.
inline constexpr std::size_t kNameBytes = 255;
inline constexpr std::size_t kDescriptionBytes = 1 << 30;  ///< The description of one span in a ticket.
inline constexpr std::size_t kChannelDepth = 1 << 16;
inline constexpr std::size_t kChannelBlocks = 1 << 15;     ///< Blocks in one write of a channel.
inline constexpr std::size_t kChannelCounters = 1 << 16;   ///< Counters of one target.
inline constexpr std::size_t kChannelAdd = (1 << 16) - 1;  ///< What one write adds to its counter.
inline constexpr std::size_t kChannelTargets = 1 << 12;    ///< Targets between two endpoints, in both directions.

}  // namespace crossdock::limits
