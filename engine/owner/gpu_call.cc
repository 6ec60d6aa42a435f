#include "engine/owner/gpu_call.h"

#include "engine/wire/protocol.h"

namespace crossdock {

std::optional<std::uint64_t> GpuCall::result() const {
  if (!done_) return {};
  if (error_) throw Error(*error_);
  return word_;
}

os::Next GpuCall::step() {
  try {
    word_ = poll_();
    if (!word_) return os::Next::poll(began_, 50us);
  } catch (const std::exception& error) {
    error_ = as_error(error);
  }
  poll_ = nullptr;  // It may hold a pass through a guard, which a revoke waits for.
  done_ = true;
  std::exchange(finished_, nullptr)();
  return os::Next::finished();
}

}  // namespace crossdock
