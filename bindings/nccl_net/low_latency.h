#pragma once

// NCCL's protocols LL and LL128 put flags among the data, and the GPU polls them in the receive buffer without waiting
// for `test`. A flag must therefore never be visible before its data. Neither a socket nor a NIC promises that, so such
// bytes arrive elsewhere first, and are then copied in order.

#include <cstddef>
#include <string_view>

namespace crossdock::nccl_net {

/// Whether a send may be of LL or LL128. NCCL doesn't tell a plugin the protocol, but it sends a message of those two
/// from host memory only once all of its flags are equal. Other data that looks the same only costs one more copy.
bool may_have_flags(std::string_view bytes, std::size_t registered_bytes);

/// Copies so that each aligned 8 bytes appear at once, and the last 8 of each 128 appear after all before them.
void copy_in_order(std::string_view bytes, char* target);

}  // namespace crossdock::nccl_net
