#include "engine/owner/gpu_call.h"

#include <utility>

#include "engine/wire/control_frames.h"

namespace crossdock {

os::Next GpuCall::step() {
  std::optional<std::uint64_t> word;
  std::optional<Error> error;
  try {
    word = poll_();
    if (!word) return os::Next::poll(began_, 50us);
  } catch (const std::exception& failure) {
    error = as_error(failure);
  }
  poll_ = nullptr;  // The function may be inside a ticket's guard, which a revoke waits for.
  if (const Finish finish = std::exchange(finish_, nullptr)) finish(word.value_or(0), error);
  return os::Next::finished();
}

}  // namespace crossdock
