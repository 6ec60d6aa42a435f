#pragma once

// Launches the copy and atomic kernels on one GPU.

#include <cuda.h>

#include <memory>
#include <mutex>
#include <vector>

#include "engine/device/gpu.h"

namespace crossdock::cuda {

/// Each kernel in flight has a slot, with its own stream and table. So no kernel waits for another, and a launch
/// allocates no GPU memory. Every call is thread-safe. A launcher lives as long as the process.
class Launcher {
 public:
  explicit Launcher(CUcontext context);

  std::unique_ptr<GpuWork> copy(const Layout& from, const Layout& to, unsigned sms);
  std::unique_ptr<GpuWork> copy_by_driver(const Layout& from, const Layout& to);
  std::unique_ptr<GpuWork> apply(const Atomic& atomic, std::uint64_t address);

 private:
  struct Slot {
    CUstream stream = nullptr;  ///< Whichever of the next two streams the current launch uses.
    CUstream for_short = nullptr;
    CUstream for_long = nullptr;
    std::uint64_t* host_table = nullptr;  ///< In pinned memory. An atomic's result, or the driver's flag, goes here.
    CUdeviceptr device_table = 0;
  };
  class Launch;

  std::unique_ptr<Launch> take_slot(std::uint64_t nbytes);

  CUcontext context_;
  std::mutex mutex_;
  std::vector<Slot> free_;
};

}  // namespace crossdock::cuda
