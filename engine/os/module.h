#pragma once

// Loads the modules that link to a vendor's library, such as libcrossdock_cuda.so.

#include <filesystem>
#include <string>

namespace crossdock::os {

/// Returns the folder of the library or program that contains the engine. The modules are in the same folder.
std::filesystem::path own_folder();

bool has_module(const char* file);

/// Loads the module, which is never unloaded, and returns its entry point. Throws std::runtime_error on failure.
void* module_entry(const char* file, const char* symbol);

std::string last_loader_error();

}  // namespace crossdock::os
