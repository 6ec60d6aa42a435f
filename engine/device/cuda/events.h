#pragma once

#include <cuda.h>

#include <array>
#include <memory>
#include <mutex>

#include "engine/device/gpu.h"

namespace crossdock::cuda {

/// Follows the user's GPU work on one device, through events of our own. Thread-safe; lives as long as the process.
class Events {
 public:
  explicit Events(CUcontext context) : context_(context) {}

  /// These return null if the work is done already.
  std::unique_ptr<GpuWork> mark(CUstream stream) const;
  /// The work before the event's latest record. A later record changes nothing.
  std::unique_ptr<GpuWork> snapshot(CUevent event);

 private:
  std::unique_ptr<GpuWork> record(CUstream stream) const;
  CUstream waiting_stream();

  CUcontext context_;
  std::mutex mutex_;
  /// A stream that waits also holds up those that share its hardware queue, so there are few, made at first need.
  std::array<CUstream, 3> waiting_{};
};

}  // namespace crossdock::cuda
