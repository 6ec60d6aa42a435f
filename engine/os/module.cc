#include "engine/os/module.h"

#include <dlfcn.h>

#include <stdexcept>

namespace crossdock::os {

std::filesystem::path own_folder() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&own_folder), &library);
  return std::filesystem::path(library.dli_fname ? library.dli_fname : "").replace_filename("");
}

bool has_module(const char* file) {
  std::error_code ignored;
  return std::filesystem::exists(own_folder() / file, ignored);
}

void* module_entry(const char* file, const char* symbol) {
  void* module = dlopen((own_folder() / file).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = module ? dlsym(module, symbol) : nullptr;
  if (!entry) throw std::runtime_error(last_loader_error());
  return entry;
}

std::string last_loader_error() {
  const char* text = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
  return text ? text : "unknown error";
}

}  // namespace crossdock::os
