#pragma once

// Registers one piece of GPU memory with NICs.

#include <array>
#include <functional>
#include <memory>
#include <string>

#include "engine/device/gpu.h"
#include "engine/os/fd.h"
#include "engine/rdma/nic.h"

namespace crossdock {

/// All NICs share one dma-buf of the piece, because the driver maps each dma-buf into the GPU's BAR1 anew, and a large
/// cache fits there only once.
class GpuPiece {
 public:
  /// Does what `Gpu::export_dma_buf` does, for the piece's GPU.
  using Exporter = std::function<int(std::uint64_t address, std::uint64_t size, Gpu::DmaBufMapping)>;

  GpuPiece(const MemoryRequest& by_address, Exporter exporter)
      : by_address_(by_address), exporter_(std::move(exporter)) {}

  /// Tries Data Direct if that is asked for, then an ordinary dma-buf, and then the memory's address, which needs the
  /// nvidia-peermem module. Throws Error if none works.
  std::unique_ptr<MemoryRegion> register_with(Nic& nic, bool data_direct);

 private:
  struct DmaBuf {
    os::Fd file;
    std::string failure;
  };

  std::unique_ptr<MemoryRegion> register_dma_buf(Nic& nic, Gpu::DmaBufMapping mapping);

  MemoryRequest by_address_;
  Exporter exporter_;
  std::array<DmaBuf, 2> by_mapping_;
};

}  // namespace crossdock
