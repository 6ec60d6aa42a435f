#pragma once

// What the module uses of libfabric 1.18 to 1.20. It is declared here, from the stable binary interface, because a
// module that is built against 1.17 runs on every later version, and the reverse fails.

#include <rdma/fabric.h>
#include <rdma/fi_endpoint.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace crossdock::libfabric {

inline constexpr std::uint32_t kFirstWithDmaBuf = FI_VERSION(1, 20);
inline constexpr std::uint64_t kMrDmaBuf = std::uint64_t{1} << 40;  // FI_MR_DMABUF
inline constexpr int kOptCudaApiPermitted = 10;                     // FI_OPT_CUDA_API_PERMITTED

// Commands for fi_control on a domain of `cxi`, from fi_cxi_ext.h. Each takes a bool.
inline constexpr int kCxiFirstCommand = -(0xccc << 16);
inline constexpr int kCxiSetMrMatchEvents = kCxiFirstCommand + 3;
inline constexpr int kCxiSetOptimizedMrs = kCxiFirstCommand + 5;
inline constexpr int kCxiSetProviderKeyCache = kCxiFirstCommand + 7;

/// fi_mr_dmabuf.
struct DmaBuf {
  int fd;
  std::uint64_t offset;
  std::size_t length;
  void* base_address;
};

/// A struct with zeroed room behind it, for the fields that have been added up to `api_version()`.
template <class Struct>
struct Extended {
  Struct known{};
  std::array<std::uint64_t, 4> added{};
};

/// The version of the interface that the module asks for. From 1.18 on, `efa` uses the NIC's own RDMA by default.
inline std::uint32_t api_version() { return std::min(fi_version(), kFirstWithDmaBuf); }

}  // namespace crossdock::libfabric
