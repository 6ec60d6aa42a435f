#pragma once

// Allocates, pins, shares and imports GPU memory, with every kind of CUDA handle. gpu.h documents each function.

#include <cuda.h>

#include <memory>

#include "engine/device/gpu.h"

namespace crossdock::cuda {

struct Device {
  int index;
  CUcontext context;
};

std::shared_ptr<void> allocate(Device device, std::uint64_t size);
std::shared_ptr<void> pin(Device device, void* data, std::uint64_t size);
GpuRange inspect(Device device, std::uint64_t address, std::uint64_t size);
GpuHandle share(Device device, const GpuRange& range, std::uint64_t offset, bool local);
std::unique_ptr<GpuImport> import(Device device, GpuSharing sharing, std::uint64_t size, bool writable);
void allow_access(Device device, Device owner, std::uint64_t address);

}  // namespace crossdock::cuda
