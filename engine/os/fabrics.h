#pragma once

// Finds the machine's fast networks in sysfs, which works even where none of their libraries is installed.

#include <filesystem>

namespace crossdock::os {

struct Fabrics {
  bool rdma = false;       ///< An InfiniBand or RoCE port is up.
  bool efa = false;        ///< A port of AWS's Elastic Fabric Adapter is up.
  bool slingshot = false;  ///< There is a Cassini NIC of HPE's.
  bool gemini = false;     ///< There is a Gemini or Aries NIC of Cray's.
  bool tcpx = false;       ///< The machine has the NICs and GPUs of Google's GPUDirect-TCPX or TCPXO.

  static Fabrics find(const std::filesystem::path& sysfs = "/sys");
};

}  // namespace crossdock::os
