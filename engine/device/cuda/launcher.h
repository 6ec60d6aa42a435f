#pragma once

#include <cuda.h>

#include <memory>
#include <mutex>
#include <vector>

#include "engine/device/gpu.h"

namespace crossdock::cuda {

/// Runs the kernels of one GPU. Each in flight has a slot, with a stream and a table of its own, so that none waits
/// for another and nothing is allocated on the way. Thread-safe; lives as long as the process.
class Launcher {
 public:
  explicit Launcher(CUcontext context);

  std::unique_ptr<GpuWork> copy(const Layout& from, const Layout& to, unsigned sms);
  std::unique_ptr<GpuWork> apply(const Atomic& atomic, std::uint64_t address);

 private:
  struct Slot {
    CUstream stream = nullptr;  ///< The one of these two that the launch takes.
    CUstream for_short = nullptr;
    CUstream for_long = nullptr;
    std::uint64_t* host_table = nullptr;  ///< Pinned. An atomic leaves its result here.
    CUdeviceptr device_table = 0;
  };
  class Launch;

  std::unique_ptr<Launch> take_slot(std::uint64_t nbytes);

  CUcontext context_;
  std::mutex mutex_;
  std::vector<Slot> free_;
};

}  // namespace crossdock::cuda
