#pragma once

#include <filesystem>
#include <string>

namespace crossdock::os {

/// The folder of the library or program that holds the engine. Its modules lie beside it.
std::filesystem::path own_folder();

bool has_module(const char* file);

/// Loads the module, for good, and finds its entry point. Throws std::runtime_error with the loader's reason.
void* module_entry(const char* file, const char* symbol);

std::string last_loader_error();

}  // namespace crossdock::os
