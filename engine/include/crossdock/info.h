#pragma once

// Reports the transports, GPUs, NICs and settings that this machine offers.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/api.h"

namespace crossdock {

struct TransportInfo {
  std::string name;
  bool usable = false;
  std::string detail;  ///< What the transport carries, or why it is not usable.
};

struct GpuInfo {
  int index = 0;
  std::string name;
  std::string uuid;
  std::uint64_t memory_bytes = 0;
  int sms = 0;
  std::string pci_address;  ///< In the form that sysfs uses.
};

struct NicInfo {
  std::string name;
  std::string address;
  std::optional<std::uint64_t> speed_mbps;
  bool is_default = false;
};

/// One port of an RDMA device.
struct RdmaPortInfo {
  std::string name;
  std::string link_layer;
  std::uint64_t speed_mbps = 0;
  unsigned gid_index = 0;
  std::string gid;
  bool usable = false;
  std::string detail;  ///< Why the port is not usable, or empty if it is.
  unsigned traffic_class = 0;
};

struct SettingInfo {
  std::string name;
  std::string variable;
  std::string type;
  std::string default_value;
  std::string value;
  std::string help;
  std::string site;  ///< The variable of UCX or NCCL from which the value comes, or empty.
};

struct Info {
  std::vector<TransportInfo> transports;
  std::vector<GpuInfo> gpus;
  std::vector<NicInfo> nics;
  std::vector<RdmaPortInfo> rdma_ports;
  std::vector<SettingInfo> settings;
};

/// Returns what this machine offers. Starts the CUDA driver, if there is one.
CROSSDOCK_API Info info();

/// For the engine.
CROSSDOCK_API std::vector<std::string> setting_names();

}  // namespace crossdock
