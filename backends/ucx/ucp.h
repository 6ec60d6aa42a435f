#pragma once

#include <memory>

#include "crossdock/api.h"
#include "engine/core/messages/pipe.h"

namespace crossdock {

/// A UCP context. Thread-safe. Its pipes keep it alive. Failures throw Error.
class Ucp {
 public:
  virtual ~Ucp() = default;

  virtual std::unique_ptr<Pipe> make_pipe() = 0;
};

inline constexpr const char* kUcpModule = "libcrossdock_ucx.so";

/// The module's entry point.
extern "C" CROSSDOCK_API void crossdock_start_ucp(std::shared_ptr<Ucp>& ucp);

}  // namespace crossdock
