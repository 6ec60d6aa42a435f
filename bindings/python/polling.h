#pragma once

// The short waits of torch.distributed, which poll because waking a thread would take longer.

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#include "bindings/python/mailbox.h"
#include "engine/os/clock.h"

namespace crossdock::python {

/// Returns false if the time runs out.
template <class Condition>
bool spin_until(const Condition& is_met, Duration patience) {
  // A longer wait may be for a rank that needs this processor.
  constexpr Duration kSpinWithoutYielding = std::chrono::microseconds(50);
  if (is_met()) return true;
  const Instant start = Clock::now();
  while (!is_met()) {
    const Duration waited = Clock::now() - start;
    if (waited >= patience) return false;
    if (waited >= kSpinWithoutYielding) std::this_thread::yield();
  }
  return true;
}

/// Waits for the work that is queued on a stream. Returns false if the time runs out, or the stream is being captured.
inline bool await_stream(void* stream, int device, Duration patience) {
  After mark;
  try {
    mark = mark_now({.stream = {{stream, device}}}, device);
  } catch (const std::invalid_argument&) {
    return false;
  }
  return spin_until([&] { return is_done(mark); }, patience);
}

/// Returns a ring's oldest payload, or nothing if none has come by the deadline.
inline std::optional<std::string_view> await_payload(const Mailbox& mailbox, std::size_t ring, Instant deadline) {
  std::optional<std::string_view> payload;
  spin_until([&] { return (payload = mailbox.peek(ring)).has_value(); }, deadline - Clock::now());
  return payload;
}

/// Transfers of memory that only the caller keeps alive, which therefore end before they go out of scope.
class ScopedTransfers {
 public:
  explicit ScopedTransfers(std::size_t most) { transfers_.reserve(most); }
  ScopedTransfers(const ScopedTransfers&) = delete;
  ScopedTransfers& operator=(const ScopedTransfers&) = delete;
  ~ScopedTransfers() { cancel(); }

  void add(Transfer transfer) { transfers_.push_back(std::move(transfer)); }

  /// Cancels those that have not ended in time, and returns whether all have succeeded.
  bool succeed_within(Duration patience) const {
    wait_for(transfers_, patience, false);
    cancel();
    // Asking for each error keeps the endpoint from throwing it when it closes.
    return std::ranges::count_if(transfers_, &Transfer::error) == 0;
  }

 private:
  void cancel() const {
    for (const Transfer& transfer : transfers_) {
      if (!transfer.done()) transfer.cancel();
    }
  }

  std::vector<Transfer> transfers_;
};

}  // namespace crossdock::python
