#pragma once

#include <cstdlib>
#include <string_view>

namespace crossdock::os {

/// The result is empty if the variable is not set.
inline std::string_view environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): the engine never changes the environment
  return value ? value : "";
}

}  // namespace crossdock::os
