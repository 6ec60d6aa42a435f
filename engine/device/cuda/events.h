#pragma once

// Follows the user's GPU work, so that a transfer can start once that work is done.

#include <cuda.h>

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "engine/device/gpu.h"

namespace crossdock::cuda {

/// There is one for each device, and it lives as long as the process. Every call is thread-safe.
class Events {
 public:
  explicit Events(CUcontext context) : context_(context) {}

  /// These implement Gpu::mark and Gpu::snapshot.
  std::unique_ptr<GpuWork> mark(CUstream stream) const;
  std::unique_ptr<GpuWork> snapshot(CUevent event);

 private:
  struct ReturnStream {
    Events* events;
    void operator()(CUstream stream) const;
  };
  /// A spare stream that no other thread can use meanwhile, so that the driver can be called with no lock held.
  using BorrowedStream = std::unique_ptr<CUstream_st, ReturnStream>;

  std::unique_ptr<GpuWork> record(CUstream stream) const;
  BorrowedStream borrow_idle_stream();
  /// Returns null if every stream is borrowed.
  BorrowedStream borrow_oldest_stream();

  CUcontext context_;
  std::atomic<std::size_t> stream_count_ = 0;  ///< Includes the borrowed streams.
  std::mutex mutex_;
  std::deque<CUstream> spare_streams_;  ///< The least recently used comes first, since it is the likeliest to be idle.
};

}  // namespace crossdock::cuda
