#pragma once

// Tells which network NCCL would use on this machine.

#include <string>

#include "engine/os/fabrics.h"
#include "engine/os/settings.h"

namespace crossdock::nccl {

/// Why NCCL may send over plain TCP; empty if it uses a fabric. TCPX is plain TCP too, though its NICs reach GPU
/// memory.
std::string sockets_remark(const os::Fabrics& fabrics);

/// Throws `no_route` unless `transports` names nccl. Where only NCCL can use the machine's fabric, the error says what
/// to set, and is logged once in each process.
void require_named(const Settings& settings, const os::Fabrics& fabrics);

}  // namespace crossdock::nccl
