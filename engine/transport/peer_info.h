#pragma once

#include <sys/types.h>

#include <algorithm>
#include <string>
#include <vector>

#include "engine/wire/ticket.h"

namespace crossdock {

/// What a handshake has proved of a peer, and where the peer is.
struct PeerInfo {
  Incarnation incarnation{};
  /// The peer was reached by a local socket, so descriptors can be passed to it and its control page is mapped.
  bool local = false;
  bool same_process = false;
  bool same_kernel = false;
  pid_t pid = 0;                        ///< 0 unless the peer is local, and is visible from this pid namespace.
  bool encrypts_data = true;            ///< False only if both ends have turned that off.
  bool allows_compression = true;       ///< False if either end has turned that off.
  std::vector<std::string> transports;  ///< In its order of preference.

  bool has_transport(std::string_view name) const { return std::ranges::count(transports, name) > 0; }
};

}  // namespace crossdock
