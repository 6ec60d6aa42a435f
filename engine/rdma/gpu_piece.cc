#include "engine/rdma/gpu_piece.h"

#include <unistd.h>

#include "engine/os/text.h"

namespace crossdock {

std::unique_ptr<MemoryRegion> GpuPiece::register_with(Nic& nic, bool data_direct) {
  std::string failure;
  for (const auto mapping : {Gpu::DmaBufMapping::pcie, Gpu::DmaBufMapping::standard}) {
    try {
      if (data_direct || mapping == Gpu::DmaBufMapping::standard) return register_dma_buf(nic, mapping);
    } catch (const std::runtime_error& error) {
      failure = error.what();
    }
  }
  try {
    return nic.register_memory(by_address_);
  } catch (const Error& error) {
    throw Error(Fault::failed, fmt::format("no GPUDirect, by dma-buf ({}) or by peermem ({}); use NVIDIA's open kernel "
                                           "modules, or load nvidia-peermem",
                                           failure, error.what()));
  }
}

std::unique_ptr<MemoryRegion> GpuPiece::register_dma_buf(Nic& nic, Gpu::DmaBufMapping mapping) {
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  MemoryRequest request = by_address_;
  request.dma_buf_offset = request.address % page;
  request.data_direct = mapping == Gpu::DmaBufMapping::pcie;

  DmaBuf& shared = by_mapping_[static_cast<std::size_t>(mapping)];
  if (!shared.file && shared.failure.empty()) {
    try {
      const std::uint64_t size = (request.dma_buf_offset + request.size + page - 1) / page * page;
      shared.file = os::Fd(exporter_(request.address - request.dma_buf_offset, size, mapping), "make a dma-buf");
    } catch (const std::runtime_error& error) {
      shared.failure = error.what();
    }
  }
  if (!shared.file) throw Error(Fault::failed, shared.failure);
  request.dma_buf = shared.file.get();
  return nic.register_memory(request);
}

}  // namespace crossdock
