#pragma once

// The messages of a data connection. The holder sends a request for each slice, and the owner replies to each request
// in order. docs/internals/protocol.md describes them.

#include <cstdint>
#include <string>

#include "engine/device/staging.h"
#include "engine/wire/codec.h"
#include "engine/wire/ticket.h"

namespace crossdock {

enum class Action : std::uint8_t { write = 1, read = 2, atomic = 3 };

inline constexpr std::uint64_t kMaxSliceBytes = Staging::kChunkBytes;
inline constexpr std::uint64_t kMaxSliceRuns = 1024;
/// The encoding that spends the most on each run is a pattern of two runs with four axes, which takes 117 bytes.
inline constexpr std::size_t kMaxPatternBytes = 59 * kMaxSliceRuns;

/// The most runs that one call on a stream is given. Linux copies the whole list, however few bytes then move.
inline constexpr std::size_t kRunsPerCall = 256;

/// The header of a request to read or write one slice. The patterns follow, as offsets in the ticket, and then a
/// write's data.
struct SliceRequest {
  std::uint16_t action = 0;  ///< An Action.
  std::uint16_t patterns = 0;
  std::uint32_t pattern_bytes = 0;
  TicketProof handle;  ///< It stands for the ticket on this connection, and on no other.
  std::uint32_t nbytes = 0;
  /// For a write, the length of the compressed frame that follows in place of the data. For a read, the longest frame
  /// that may come back in its place. With 0, the data goes as it is.
  std::uint32_t frame_bytes = 0;
};

enum class SliceStatus : std::uint32_t {
  done = 0,
  denied = 1,
  out_of_range = 2,
  failed = 3,
  /// This is a progress report, and replies to nothing. It says that the next request is still arriving.
  receiving = 4,
  /// This replies to nothing either. It asks the holder to close the connection once no reply is owed.
  closing = 5,
  /// The request was denied by an endpoint that is closing.
  owner_gone = 6,
  /// The slice's compressed frame was damaged.
  damaged = 7,
};

/// The header of a reply. If a read has succeeded, its data follows, as a compressed frame if it is shorter than the
/// slice.
struct SliceReply {
  SliceStatus status = SliceStatus::done;
  std::uint32_t nbytes = 0;
};

template <Plain T>
std::string encoded(const T& header) {
  return Writer().put(header).take();
}

/// A request with no ticket and no data, which the owner denies. It stands in for a request that can't be sent, so that
/// the replies stay in step, and it also probes whether a connection works.
inline std::string empty_request() { return encoded(SliceRequest{static_cast<std::uint16_t>(Action::write)}); }

}  // namespace crossdock
