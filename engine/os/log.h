#pragma once

#include <string>

#include "crossdock/log.h"

namespace crossdock {

void log(LogLevel level, const std::string& message);

}  // namespace crossdock
