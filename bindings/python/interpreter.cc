#include "bindings/python/interpreter.h"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>

#include "engine/os/interruptible_wait.h"

namespace crossdock::python {

void WithoutGil::check_signals() const {
  std::optional<py::error_already_set> raised;
  take_gil();
  run_deferred();
  if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) raised.emplace();
  PyEval_SaveThread();
  if (raised) throw std::move(*raised);
}

void WithoutGil::take_gil() const {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    // At exit, Python ends a daemon thread by unwinding it. The destructors would drop references without the GIL.
    for (;;) pause();
  }
}

void close_and_release(const std::function<void()>& close) {
  try {
    interruptibly(close);
  } catch (const Error&) {
    run_deferred();
    throw;
  }
  run_deferred();
}

Duration timeout_of(const py::handle& timeout) {
  if (timeout.is_none()) return Duration::max();
  const double seconds = PyFloat_AsDouble(timeout.ptr());
  if (seconds == -1 && PyErr_Occurred()) throw py::error_already_set();
  if (!(seconds >= 0)) throw py::value_error("timeout must be a number of seconds, not below 0");
  return seconds > 1e9 ? Duration::max() : std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

bool wait_without_gil(Duration timeout, const std::function<bool(Duration)>& wait) {
  const auto step = [&](Duration interval) { return wait(std::max(interval, Duration::zero())); };
  const bool met = timeout == Duration::zero() ? without_gil([&] { return wait(timeout); })
                                               : interruptibly([&] { return wait_interruptibly(timeout, step); });
  run_deferred();
  return met;
}

}  // namespace crossdock::python
