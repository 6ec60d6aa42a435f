#pragma once

// Keeps the proxy's thread on the processor that its GPU and NIC hang from.

#include <sched.h>

#include <string>
#include <string_view>

namespace crossdock::ep {

/// The cores of `allowed` that a sysfs mask names, such as "00ff,00000000". If it names none, all of `allowed`.
cpu_set_t cores_within(const cpu_set_t& allowed, std::string_view mask);

/// Narrows the calling thread's cores to those near the device.
void run_near_pci_device(const std::string& address);

}  // namespace crossdock::ep
