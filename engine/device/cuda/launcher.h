#pragma once

// Launches the engine's kernels on one GPU.

#include <cuda.h>

#include <memory>
#include <mutex>
#include <vector>

#include "engine/device/cuda/kernels.h"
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
  std::unique_ptr<GpuWork> compress(const Layout& from, std::span<char> frame, unsigned sms);
  std::unique_ptr<GpuWork> decompress(const char* frame, const Layout& to, unsigned sms);

 private:
  struct Slot {
    CUstream stream = nullptr;  ///< Whichever of the next two streams the current launch uses.
    CUstream for_short = nullptr;
    CUstream for_long = nullptr;
    std::uint64_t* host_table = nullptr;  ///< In pinned memory. The driver's flag goes in its first word.
    CUdeviceptr device_table = 0;
    std::uint64_t* result = nullptr;  ///< A word in pinned memory, which a kernel writes.
  };
  class Launch;

  std::unique_ptr<Launch> take_slot(std::uint64_t nbytes);
  /// Puts the layouts in the slot's table, and uploads that unless it fits in the plan. With `counter`, a zero follows
  /// them in GPU memory, and `counter` is set to its address. The context must be current.
  static CopyPlan make_plan(const Slot& slot, const Layout& from, const Layout& to, unsigned** counter = nullptr);

  CUcontext context_;
  std::mutex mutex_;
  std::vector<Slot> free_;
};

}  // namespace crossdock::cuda
