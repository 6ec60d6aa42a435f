#pragma once

// Access to the CUDA driver API, without linking to libcuda.

#include <cuda.h>
#include <sys/types.h>

#include <string_view>

namespace crossdock::cuda {

// cuda.h defines many of these names as macros for versioned symbols. Passing each name through X expands it first.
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
  X(cuMemcpyAsync)                    \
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
  X(cuStreamWriteValue32)             \
  X(cuThreadExchangeStreamCaptureMode)

/// The driver's functions, which are looked up at run time.
struct Driver {
#define CROSSDOCK_DECLARE(name) decltype(&::name) name;  // NOLINT(bugprone-macro-parentheses)
  CROSSDOCK_DRIVER_FUNCTIONS(CROSSDOCK_DECLARE)
#undef CROSSDOCK_DECLARE
  pid_t process;  ///< The process that loaded the driver.
};

const Driver& driver();

/// Throws "cannot <doing>: ..." unless the call succeeded.
void check(CUresult result, std::string_view doing);

/// Interprets the result of a query on a stream or an event. Throws if the work failed.
bool is_done(CUresult result);

/// Returns 0 if the driver doesn't know the attribute.
int device_attribute(int index, CUdevice_attribute attribute);

/// Returns false in a forked child, where destructors must leave the parent's CUDA objects alone.
bool in_own_process();

/// Makes a context current, and sets this thread's capture mode to relaxed, so that its calls are allowed while any
/// thread captures a graph. The destructor restores both.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool pushed_;
};

}  // namespace crossdock::cuda
