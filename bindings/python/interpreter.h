#pragma once

// Keeps the engine's threads and the Python interpreter apart. The engine never takes the GIL. When it drops a
// reference to a Python object, or logs a line, the work is deferred to a thread that holds the GIL.

#include <pybind11/pybind11.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "crossdock/interrupt.h"
#include "crossdock/transfer.h"

namespace crossdock::python {

namespace py = pybind11;

/// Sends the engine's log lines to Python's `logging`.
void take_over_logging();

/// Returns a pointer that any thread may drop. Some time after its last copy has gone, `release` runs with the GIL.
std::shared_ptr<void> released_with_gil(void* pointer, void (*release)(void*));
std::shared_ptr<void> keep_alive(py::object object);

inline std::atomic<bool> has_deferred_work = false;
void drain_deferred_work();

/// Runs the deferred releases and log lines. The caller holds the GIL, and none of the engine's locks.
inline void run_deferred() {
  if (has_deferred_work.load(std::memory_order_relaxed)) [[unlikely]]
    drain_deferred_work();
}

/// Stops scheduling deferred work on the interpreter, which is about to exit.
void stop_scheduling();

/// Releases the GIL for as long as it lives.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { take_gil(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  /// Takes the GIL for a moment to run the deferred work and Python's signal handlers. Throws what a handler raises.
  void check_signals() const;

 private:
  void take_gil() const;

  PyThreadState* state_;
};

template <class Function>
auto without_gil(const Function& function) {
  const WithoutGil released;
  return function();
}

/// Like `without_gil`, but Ctrl-C ends any wait for a peer that `function` makes in the engine.
template <class Function>
auto interruptibly(const Function& function) {
  const WithoutGil released;
  const InterruptScope scope([&] { released.check_signals(); });
  return function();
}

/// Calls `close` interruptibly. Then releases the tensors that the engine has dropped, even if `close` throws.
void close_and_release(const std::function<void()>& close);

/// Converts a timeout in seconds. None means no limit. Throws for a negative number or NaN.
Duration timeout_of(const py::handle& timeout);

/// Calls `wait` with short timeouts until it returns true, and returns false if `timeout` runs out first. The GIL is
/// released meanwhile, and Ctrl-C ends the wait.
bool wait_without_gil(Duration timeout, const std::function<bool(Duration)>& wait);

}  // namespace crossdock::python
