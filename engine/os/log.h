#pragma once

// The engine's one logger. A line goes to the sink that `set_log_sink` has installed, or nowhere.

#include <string>

#include "crossdock/log.h"

namespace crossdock {

void log(LogLevel level, const std::string& message);

}  // namespace crossdock
