#pragma once

#include <cuda.h>

#include <deque>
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
  std::deque<CUstream> waiting_;  ///< Each waits for at most one of the user's events, unless there are very many.
};

}  // namespace crossdock::cuda
