#include "bindings/nccl_net/reporting.h"

#include <atomic>

#include "crossdock/error.h"
#include "crossdock/log.h"

namespace crossdock::nccl_net {
namespace {

std::atomic<Logger> nccl_logger{nullptr};

void forward(LogLevel level, const std::string& message) {
  if (level >= LogLevel::info) report(level >= LogLevel::warning ? Severity::warning : Severity::info, message.c_str());
}

Result failure(Result result, const std::exception& error) {
  report(Severity::warning, error.what());
  return result;
}

}  // namespace

void use_logger(Logger logger) {
  nccl_logger = logger;
  // If the Python package has been imported, the engine's log keeps going to Python's `logging`.
  if (const LogSink earlier = set_log_sink(forward)) set_log_sink(earlier);
}

void report(Severity severity, const char* message) noexcept {
  if (const Logger logger = nccl_logger) logger(severity, kInitAndNet, "crossdock", 0, "NET/crossdock : %s", message);
}

Result current_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    const Fault fault = error.fault();
    const bool remote = fault == Fault::peer_lost || fault == Fault::timeout || fault == Fault::access_denied;
    return failure(remote ? Result::remote_error : Result::system_error, error);
  } catch (const Misuse& error) {
    return failure(Result::internal_error, error);
  } catch (const std::invalid_argument& error) {
    return failure(Result::invalid_usage, error);
  } catch (const std::exception& error) {
    return failure(Result::system_error, error);
  } catch (...) {
    return Result::system_error;
  }
}

}  // namespace crossdock::nccl_net
