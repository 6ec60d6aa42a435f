#pragma once

// ConnectX-8's Data Direct: a second PCIe function of the NIC, on the switch of one GPU. Its calls came with rdma-core
// 54, so they are looked up by name.

#include <infiniband/verbs.h>

#include <cstdint>
#include <string>

namespace crossdock::verbs {

/// Returns the function's folder from the root of sysfs on, or nothing if the device has none.
std::string find_data_direct(ibv_context* context);

/// As `ibv_reg_dmabuf_mr`, for a device that has the function and a dma-buf that is mapped through PCIe.
ibv_mr* register_data_direct(ibv_pd* domain, std::uint64_t offset, std::size_t length, std::uint64_t address,
                             int dma_buf, int access);

}  // namespace crossdock::verbs
