#pragma once

#include <cuda.h>
#include <sys/types.h>

#include <string_view>

namespace crossdock::cuda {

// cuda.h renames many of these to their current versions, so each passes through one more macro.
#define CROSSDOCK_DRIVER_FUNCTIONS(X) \
  X(cuCtxEnablePeerAccess)            \
  X(cuCtxGetDevice)                   \
  X(cuCtxPopCurrent)                  \
  X(cuCtxPushCurrent)                 \
  X(cuCtxGetStreamPriorityRange)      \
  X(cuDeviceGet)                      \
  X(cuDeviceGetAttribute)             \
  X(cuDeviceGetCount)                 \
  X(cuDeviceGetName)                  \
  X(cuDeviceGetP2PAttribute)          \
  X(cuDeviceGetPCIBusId)              \
  X(cuDeviceGetUuid)                  \
  X(cuDevicePrimaryCtxRetain)         \
  X(cuDeviceTotalMem)                 \
  X(cuEventCreate)                    \
  X(cuEventDestroy)                   \
  X(cuEventQuery)                     \
  X(cuEventRecord)                    \
  X(cuFlushGPUDirectRDMAWrites)       \
  X(cuGetErrorString)                 \
  X(cuInit)                           \
  X(cuIpcCloseMemHandle)              \
  X(cuIpcGetMemHandle)                \
  X(cuIpcOpenMemHandle)               \
  X(cuMemAddressFree)                 \
  X(cuMemAddressReserve)              \
  X(cuMemAlloc)                       \
  X(cuMemCreate)                      \
  X(cuMemExportToShareableHandle)     \
  X(cuMemFree)                        \
  X(cuMemGetAddressRange)             \
  X(cuMemGetAllocationGranularity)    \
  X(cuMemGetHandleForAddressRange)    \
  X(cuMemHostAlloc)                   \
  X(cuMemHostGetDevicePointer)        \
  X(cuMemHostRegister)                \
  X(cuMemHostUnregister)              \
  X(cuMemImportFromShareableHandle)   \
  X(cuMemMap)                         \
  X(cuMemRelease)                     \
  X(cuMemRetainAllocationHandle)      \
  X(cuMemSetAccess)                   \
  X(cuMemUnmap)                       \
  X(cuMemcpyHtoDAsync)                \
  X(cuMemsetD8Async)                  \
  X(cuPointerGetAttribute)            \
  X(cuPointerGetAttributes)           \
  X(cuPointerSetAttribute)            \
  X(cuStreamCreateWithPriority)       \
  X(cuStreamDestroy)                  \
  X(cuStreamIsCapturing)              \
  X(cuStreamQuery)                    \
  X(cuStreamSynchronize)              \
  X(cuStreamWaitEvent)                \
  X(cuThreadExchangeStreamCaptureMode)

/// The driver's functions, found at run time: nothing links to it.
struct Driver {
#define CROSSDOCK_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  CROSSDOCK_DRIVER_FUNCTIONS(CROSSDOCK_DECLARE)
#undef CROSSDOCK_DECLARE
  pid_t process;
};

const Driver& driver();

/// Throws "cannot <doing>: ..." unless it succeeded.
void check(CUresult result, std::string_view doing);

/// For a query: whether the work is done. Throws if it failed.
bool is_done(CUresult result);

/// False in a forked child, where destructors must leave the parent's CUDA objects alone.
bool in_own_process();

/// Makes a context current, and lets this thread's calls pass while any thread captures a graph. Restores both.
class Scope {
 public:
  explicit Scope(CUcontext context);
  ~Scope();
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_;
};

}  // namespace crossdock::cuda
