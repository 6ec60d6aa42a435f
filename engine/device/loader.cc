// Loads the GPU module and starts the driver, on first use.

#include <dlfcn.h>

#include <atomic>

#include "engine/device/gpu.h"
#include "engine/os/fd.h"
#include "engine/os/module.h"
#include "engine/os/once.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

struct Started {
  Gpu* gpu;
  os::ForkGuard fork_guard;
};

std::atomic<const Started*> started{nullptr};

Gpu* start_driver() { return reinterpret_cast<Gpu* (*)()>(os::module_entry(kGpuModule, "crossdock_start_gpu"))(); }

std::string missing_prerequisite() {
  if (!os::has_module(kGpuModule)) {
    return "crossdock was built without CUDA; put nvcc on the PATH and install it again";
  }
  if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL))
    return fmt::format("no NVIDIA driver ({})", os::last_loader_error());
  const Started* state = started;
  return state && state->fork_guard.inherited() ? "CUDA can't be used in a child forked after it started" : "";
}

}  // namespace

std::string gpu_unavailable_reason(bool thorough) {
  std::string reason = missing_prerequisite();
  try {
    if (thorough && reason.empty()) gpu();
  } catch (const Error& error) {
    reason = error.what();
  }
  return reason;
}

Gpu* started_gpu() {
  const Started* state = started;
  return state && !state->fork_guard.inherited() ? state->gpu : nullptr;
}

Gpu& gpu() {
  if (Gpu* running = started_gpu()) return *running;
  static os::Once once;
  try {
    if (const std::string why = missing_prerequisite(); !why.empty()) throw std::runtime_error(why);
    once.run([] { started = new Started{start_driver(), {}}; });
  } catch (const std::runtime_error& error) {
    throw Error(Fault::failed, fmt::format("GPU memory can't be used: {}", error.what()));
  }
  return *started.load()->gpu;
}

}  // namespace crossdock
