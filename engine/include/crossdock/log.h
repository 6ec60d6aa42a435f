#pragma once

// Lets an application receive the engine's log messages.

#include <cstdint>
#include <string>

#include "crossdock/api.h"

namespace crossdock {

enum class LogLevel : std::uint8_t { debug = 10, info = 20, warning = 30, error = 40 };

/// A sink runs on any thread, perhaps under the engine's locks. It must not block or call the engine.
using LogSink = void (*)(LogLevel, const std::string&);

/// Sets the process's sink, and returns the previous one. Without a sink, messages are dropped.
CROSSDOCK_API LogSink set_log_sink(LogSink sink);

}  // namespace crossdock
