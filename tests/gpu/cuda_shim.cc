// Nothing links to libcuda.so.1. The engine finds the driver's functions with dlsym, and the CUDA runtime finds them
// with cuGetProcAddress. So the shim replaces those two, and needs neither the driver's path nor a list of all its
// symbols.

#include "tests/gpu/cuda_shim.h"

#include <dlfcn.h>

#include <string_view>

#include "crossdock/api.h"

namespace crossdock::cuda_shim {
namespace {

std::atomic<decltype(&::cuGetProcAddress)> real_get_proc_address = nullptr;

CUresult get_proc_address(const char* symbol, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  const CUresult result = real_get_proc_address.load()(symbol, function, version, flags, status);
  if (result != CUDA_SUCCESS || !*function) return result;
  const std::string_view name = symbol;
  // The function has had this signature since CUDA 12.
  if (name == "cuGetProcAddress" && version >= 12000) *function = reinterpret_cast<void*>(&get_proc_address);
  if (name == "cuLaunchKernel" && flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) {
    *function = cuLaunchKernel.wrap<cuLaunchKernel>(*function);
  }
  return result;
}

void* wrap_symbol(std::string_view symbol, void* real) {
  // cuda.h defines many names as macros for versioned symbols, which the outer macro expands first.
#define CROSSDOCK_SHIM_QUOTE(name) #name
#define CROSSDOCK_SHIM_WRAP(name) \
  if (symbol == CROSSDOCK_SHIM_QUOTE(name)) return (name).wrap<name>(real);
  CROSSDOCK_SHIMMED_FUNCTIONS(CROSSDOCK_SHIM_WRAP)
  if (symbol != "cuGetProcAddress_v2") return real;
  real_get_proc_address = reinterpret_cast<decltype(&::cuGetProcAddress)>(real);
  return reinterpret_cast<void*>(&get_proc_address);
}

using Dlsym = void* (*)(void*, const char*);

Dlsym find_real_dlsym() {
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"}) {
    if (void* found = dlvsym(RTLD_NEXT, "dlsym", version)) return reinterpret_cast<Dlsym>(found);
  }
  return nullptr;
}

}  // namespace
}  // namespace crossdock::cuda_shim

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved
extern "C" CROSSDOCK_API void* dlsym(void* library, const char* symbol) noexcept {
  static const auto real_dlsym = crossdock::cuda_shim::find_real_dlsym();
  void* real = real_dlsym(library, symbol);
  return real ? crossdock::cuda_shim::wrap_symbol(symbol, real) : nullptr;
}
