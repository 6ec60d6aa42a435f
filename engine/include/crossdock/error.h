#pragma once

// The one exception type that the engine throws for failures at run time.

#include <cstdint>
#include <stdexcept>
#include <string>

#include "crossdock/api.h"

namespace crossdock {

/// Why something failed. The values travel on the wire.
enum class Fault : std::uint8_t {
  failed = 1,  ///< The system or a driver refused.
  peer_lost = 2,
  timeout = 3,
  cancelled = 4,
  access_denied = 5,
  no_route = 6,
  limit_exceeded = 7,
};

/// A failure at run time. Bad arguments throw std::invalid_argument instead, before anything moves.
class CROSSDOCK_API Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

}  // namespace crossdock
