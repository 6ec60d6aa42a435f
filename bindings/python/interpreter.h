#pragma once

// How the engine's threads and Python's stay out of each other's way. The engine never takes the GIL: references
// that it drops and lines that it logs are queued, and dealt with by a thread that has it.

#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>

#include "crossdock/interrupt.h"
#include "crossdock/transfer.h"

namespace crossdock::python {

namespace py = pybind11;

void take_over_logging();

/// Runs `release` with the GIL, some time after the last copy of the result has gone.
std::shared_ptr<void> released_with_gil(void* pointer, void (*release)(void*));
std::shared_ptr<void> keep_alive(py::object object);

/// Does what is queued. Needs the GIL, and none of the engine's locks. Cheap if there is nothing.
void catch_up();

/// After this no work is scheduled on the interpreter, which is about to go.
void stop_scheduling();

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { take_gil(); }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  /// Takes the GIL for a moment to run Python's signal handlers, and throws what they raise.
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

/// As `without_gil`, for the engine's calls that wait for a peer. Ctrl-C ends them.
template <class Function>
auto interruptibly(const Function& function) {
  const WithoutGil released;
  const InterruptScope scope([&] { released.check_signals(); });
  return function();
}

/// Calls `close` interruptibly. The tensors that it has let go of are released on return, even if it throws.
void close_and_release(const std::function<void()>& close);

/// None is for ever. Throws for a negative number or NaN.
Duration patience_of(const py::handle& timeout);

/// Calls `wait` without the GIL, in turns short enough for Ctrl-C, until it returns true or the time is up.
bool wait_in_turns(Duration patience, const std::function<bool(Duration)>& wait);

}  // namespace crossdock::python
