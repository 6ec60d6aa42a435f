#include <dlfcn.h>

#include <atomic>
#include <filesystem>
#include <mutex>

#include "engine/device/gpu.h"
#include "engine/os/fd.h"
#include "engine/os/text.h"

namespace crossdock {
namespace {

struct Started {
  Gpu* gpu;
  os::Birth birth;
};

std::atomic<const Started*> started{nullptr};

std::filesystem::path module_path() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&module_path), &library);
  return std::filesystem::path(library.dli_fname ? library.dli_fname : "").replace_filename("libcrossdock_cuda.so");
}

std::string last_loader_error() {
  const char* text = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
  return text ? text : "unknown error";
}

Gpu* start() {
  if (const std::string why = gpu_obstacle(); !why.empty()) throw std::runtime_error(why);
  void* module = dlopen(module_path().c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module ? dlsym(module, "crossdock_start_gpu") : nullptr;
  if (!entry) throw std::runtime_error(last_loader_error());
  return reinterpret_cast<Gpu* (*)()>(entry)();
}

}  // namespace

std::string gpu_obstacle() {
  std::error_code ignored;
  if (!std::filesystem::exists(module_path(), ignored)) {
    return "crossdock was built without CUDA; put nvcc on the PATH and install it again";
  }
  if (!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL)) return cat("no NVIDIA driver (", last_loader_error(), ")");
  const Started* state = started;
  return state && state->birth.inherited() ? "CUDA can't be used in a child forked after it started" : "";
}

Gpu* started_gpu() {
  const Started* state = started;
  return state && !state->birth.inherited() ? state->gpu : nullptr;
}

Gpu& gpu() {
  if (Gpu* running = started_gpu()) return *running;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  try {
    if (!started_gpu()) started = new Started{start(), {}};
  } catch (const std::runtime_error& error) {
    throw Error(Fault::failed, cat("GPU memory can't be used: ", error.what()));
  }
  return *started.load()->gpu;
}

}  // namespace crossdock
