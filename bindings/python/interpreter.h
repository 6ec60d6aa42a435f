#pragma once

// Releases the GIL while a thread waits in the engine, and lets Ctrl-C end that wait.

#include <pybind11/pybind11.h>

#include <chrono>
#include <functional>
#include <optional>

#include "bindings/python/deferred_work.h"
#include "crossdock/interrupt.h"
#include "crossdock/transfer.h"

namespace crossdock::python {

namespace py = pybind11;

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
