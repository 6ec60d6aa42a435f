#pragma once

// Keeps the engine's threads and the Python interpreter apart. The engine never takes the GIL. When it drops a
// reference to a Python object, or logs a line, the work is deferred to a thread that holds the GIL.

#include <pybind11/pybind11.h>

#include <atomic>
#include <memory>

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

}  // namespace crossdock::python
