#include "engine/device/cuda/driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <stdexcept>

#include "engine/os/text.h"

namespace crossdock::cuda {
namespace {

Driver load() {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  const auto find = [library](const char* symbol) {
    void* function = library ? dlsym(library, symbol) : nullptr;
    if (!function) throw std::runtime_error(fmt::format("the NVIDIA driver lacks {}; update it", symbol));
    return function;
  };
  Driver functions{};
#define CROSSDOCK_QUOTE(name) #name
#define CROSSDOCK_FIND(name) functions.name = reinterpret_cast<decltype(functions.name)>(find(CROSSDOCK_QUOTE(name)));
  CROSSDOCK_DRIVER_FUNCTIONS(CROSSDOCK_FIND)
  functions.process = getpid();
  return functions;
}

}  // namespace

const Driver& driver() {
  static const Driver functions = load();
  return functions;
}

void check(CUresult result, std::string_view doing) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  throw std::runtime_error(
      fmt::format("cannot {}: {} (CUDA error {})", doing, text ? text : "unknown error", static_cast<int>(result)));
}

bool is_done(CUresult result) {
  if (result != CUDA_ERROR_NOT_READY) check(result, "finish work on the GPU");
  return result == CUDA_SUCCESS;
}

int device_attribute(int index, CUdevice_attribute attribute) {
  CUdevice device = 0;
  int value = 0;
  const bool known = driver().cuDeviceGet(&device, index) == CUDA_SUCCESS &&
                     driver().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS;
  return known ? value : 0;
}

bool in_own_process() { return driver().process == getpid(); }

// The constructor must not throw, because destructors use it. If the push fails, the next call fails with a better
// message.
ContextScope::ContextScope(CUcontext context) : pushed_(driver().cuCtxPushCurrent(context) == CUDA_SUCCESS) {
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
ContextScope::~ContextScope() {
  driver().cuThreadExchangeStreamCaptureMode(&mode_);
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

}  // namespace crossdock::cuda
