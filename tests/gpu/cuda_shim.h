#pragma once

// The CUDA shim stands between a test program and the real libcuda.so.1. A test intercepts a function of the driver to
// record its arguments, or to fake an attribute or a failure. Every other call reaches the driver unchanged.
//
// The shim tests crossdock's code against the driver's documented rules. It shows nothing of the hardware that it
// fakes.

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "engine/device/cuda/driver.h"

namespace crossdock::cuda_shim {

template <class Signature>
class Wrapped;

/// One function of the driver. Thread-safe.
template <class... Arguments>
class Wrapped<CUresult(Arguments...)> {
 public:
  using Function = std::function<CUresult(Arguments...)>;

  /// Until the result is dropped, calls go to `hook`. Its first argument is the function that they went to before.
  /// Hooks on one function must be dropped in reverse order.
  [[nodiscard]] std::shared_ptr<void> intercept(std::function<CUresult(const Function&, Arguments...)> hook) {
    const std::scoped_lock lock(mutex_);
    Function before = current_;
    current_ = std::bind_front(std::move(hook), before);
    return {nullptr, [this, before](void*) {
              const std::scoped_lock restoring(mutex_);
              current_ = before;
            }};
  }

  /// Until the result is dropped, every call fails with that error.
  [[nodiscard]] std::shared_ptr<void> fail_with(CUresult error) {
    return intercept([error](const Function&, Arguments...) { return error; });
  }

  /// Returns how many calls there have been since the last time that this was asked.
  unsigned take_calls() { return calls_.exchange(0); }

  /// For the shim. `kSelf` is this object. Returns the function to hand out in place of the real one.
  template <Wrapped& kSelf>
  void* wrap(void* real) {
    real_ = reinterpret_cast<CUresult (*)(Arguments...)>(real);
    return reinterpret_cast<void*>(+[](Arguments... arguments) { return kSelf.call(arguments...); });
  }

 private:
  CUresult call(Arguments... arguments) {
    ++calls_;
    std::unique_lock lock(mutex_);
    const Function function = current_;
    lock.unlock();
    return function(arguments...);
  }

  std::atomic<CUresult (*)(Arguments...)> real_ = nullptr;
  std::atomic<unsigned> calls_ = 0;
  std::mutex mutex_;
  Function current_ = [this](Arguments... arguments) { return real_.load()(arguments...); };
};

/// The functions that tests intercept. The engine looks these up by name, so only its own calls of them are seen.
#define CROSSDOCK_SHIMMED_FUNCTIONS(X) \
  X(cuCtxEnablePeerAccess)             \
  X(cuDeviceGet)                       \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetP2PAttribute)           \
  X(cuDeviceGetPCIBusId)               \
  X(cuDeviceGetUuid)                   \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDeviceTotalMem)                  \
  X(cuMemCreate)                       \
  X(cuMemExportToShareableHandle)      \
  X(cuMemGetAllocationGranularity)     \
  X(cuMemGetHandleForAddressRange)     \
  X(cuMemcpyAsync)                     \
  X(cuPointerGetAttributes)            \
  X(cuStreamWriteValue32)

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CROSSDOCK_SHIM_DECLARE(name) inline Wrapped<decltype(::name)> name;
CROSSDOCK_SHIMMED_FUNCTIONS(CROSSDOCK_SHIM_DECLARE)
/// The CUDA runtime launches every kernel of the process through this one.
CROSSDOCK_SHIM_DECLARE(cuLaunchKernel)
#undef CROSSDOCK_SHIM_DECLARE

}  // namespace crossdock::cuda_shim
