#pragma once

// Turns exceptions into NIXL's status codes.

#include <stdexcept>
#include <type_traits>

#include "bindings/nixl/abi.h"
#include "crossdock/error.h"
#include "crossdock/log.h"

namespace crossdock::nixl {

/// Prints warnings and errors to stderr, as NIXL's logger does. A plugin can't reach that logger without NIXL's
/// headers.
void print(LogLevel level, const std::string& message);

/// Prints the error too, since a status has no text.
Status status_of(const Error& error);

/// Calls `function`, and converts whatever it throws, because no exception may reach NIXL.
template <class Function>
Status to_status(const Function& function) noexcept {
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
