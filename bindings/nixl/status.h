#pragma once

#include <stdexcept>
#include <type_traits>

#include "bindings/nixl/abi.h"
#include "crossdock/error.h"
#include "crossdock/log.h"

namespace crossdock::nixl {

/// NIXL has no logger that a plugin can reach without its headers, and its own goes to the same place.
void print(LogLevel level, const std::string& message);

/// Prints the error too, since a status has no text.
Status status_of(const Error& error);

/// No exception may reach NIXL.
template <class Function>
Status guarded(const Function& function) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(function())>) {
      function();
      return Status::success;
    } else {
      return function();
    }
  } catch (const Error& error) {
    return status_of(error);
  } catch (const std::invalid_argument& error) {
    print(LogLevel::error, error.what());
    return Status::invalid_parameter;
  } catch (const std::exception& error) {
    print(LogLevel::error, error.what());
    return Status::backend;
  }
}

}  // namespace crossdock::nixl
