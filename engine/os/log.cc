#include "engine/os/log.h"

#include <atomic>

namespace crossdock {
namespace {

std::atomic<LogSink> current_sink{nullptr};

}  // namespace

LogSink set_log_sink(LogSink sink) { return current_sink.exchange(sink); }

void log(LogLevel level, const std::string& message) {
  if (const LogSink sink = current_sink) sink(level, message);
}

}  // namespace crossdock
