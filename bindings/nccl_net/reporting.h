#pragma once

// Turns log messages and exceptions into NCCL's log lines and results.

#include <stdexcept>
#include <string>

#include "bindings/nccl_net/abi.h"

namespace crossdock::nccl_net {

/// NCCL has broken a rule of the interface.
class Misuse : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

/// Sends the plugin's messages to NCCL's log. The engine's go there too, unless the process has a sink for them.
void use_logger(Logger logger);
void report(Severity severity, const char* message) noexcept;

/// Logs the exception that is being handled, and returns its result.
Result current_failure() noexcept;

template <class Function>
Result to_result(const Function& function) noexcept {
  try {
    function();
    return Result::success;
  } catch (...) {
    return current_failure();
  }
}

}  // namespace crossdock::nccl_net
