#pragma once

// What connections carry. Each request gets one reply, in order, perhaps after reports of progress. docs/protocol.md
// describes them.

#include <cstdint>
#include <string>

#include "engine/device/staging.h"
#include "engine/wire/codec.h"
#include "engine/wire/ticket.h"

namespace crossdock {

enum class Action : std::uint8_t { write = 1, read = 2, atomic = 3 };

inline constexpr std::uint64_t kMaxSliceBytes = Staging::kChunkBytes;
inline constexpr std::uint64_t kMaxSliceRuns = 1024;
/// The most that a run takes is in a pattern of two runs with four axes, which has 117 bytes.
inline constexpr std::size_t kMaxPatternBytes = 59 * kMaxSliceRuns;

/// Each call on a stream is given at most this many runs: the kernel copies the whole list, however little moves.
inline constexpr std::size_t kRunsPerCall = 256;

/// Followed by the patterns, as offsets in the ticket; and for a write, by the data.
struct Request {
  std::uint16_t action = 0;  ///< An Action.
  std::uint16_t patterns = 0;
  std::uint32_t pattern_bytes = 0;
  Credential credential;
  std::uint64_t nbytes = 0;
};

enum class Status : std::uint32_t {
  done = 0,
  denied = 1,
  out_of_range = 2,
  failed = 3,
  /// Not a reply, but a report that the next request is still arriving.
  receiving = 4,
};

/// For a read that is done, followed by the data.
struct Reply {
  Status status = Status::done;
  std::uint32_t nbytes = 0;
};

template <Plain T>
std::string encoded(const T& header) {
  return Writer().put(header).take();
}

/// It has no ticket and no data, and is refused. So it keeps the replies in step, and shows that a connection works.
inline std::string empty_request() { return encoded(Request{static_cast<std::uint16_t>(Action::write)}); }

}  // namespace crossdock
