#pragma once

#include <cstdint>
#include <string>

#include "crossdock/api.h"

namespace crossdock {

enum class LogLevel : std::uint8_t { debug = 10, info = 20, warning = 30, error = 40 };

/// Runs on any thread, perhaps under the engine's locks: it must not block or call the engine.
using LogSink = void (*)(LogLevel, const std::string&);

/// Without a sink, messages are dropped. Returns the sink that it replaces.
CROSSDOCK_API LogSink set_log_sink(LogSink sink);

}  // namespace crossdock
