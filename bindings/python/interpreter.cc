#include "bindings/python/interpreter.h"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "bindings/python/convert.h"
#include "crossdock/log.h"

#if PY_VERSION_HEX < 0x030C0000
// The public call of these versions finds the interpreter through the thread that has the GIL, which may be exiting.
// NOLINTNEXTLINE(bugprone-reserved-identifier): CPython's name
extern "C" PyAPI_FUNC(int) _PyEval_AddPendingCall(PyInterpreterState*, int (*)(void*), void*);
#endif

namespace crossdock::python {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxQueuedLines = 1000;

struct Backlog {
  std::mutex mutex;
  std::deque<std::pair<void*, void (*)(void*)>> releases;
  std::vector<std::pair<LogLevel, std::string>> lines;
  std::atomic<bool> waiting = false;
  bool scheduled = false;
  bool open = true;
};

// Never destroyed: an engine thread may outlive static destructors.
Backlog& backlog() {
  static auto* const queue = new Backlog;
  return *queue;
}

// The main thread runs this between bytecodes, so a program that never calls us again still frees its tensors. Before
// Python 3.12 it does so only after it next takes the GIL.
int catch_up_when_called(void* /*unused*/) {
  {
    const std::scoped_lock lock(backlog().mutex);
    backlog().scheduled = false;
  }
  catch_up();
  return 0;
}

bool schedule(int (*function)(void*)) {
#if PY_VERSION_HEX < 0x030C0000
  return _PyEval_AddPendingCall(PyInterpreterState_Main(), function, nullptr) == 0;
#else
  return Py_AddPendingCall(function, nullptr) == 0;
#endif
}

void raise_soon(py::error_already_set error) {
  auto kept = std::make_unique<py::error_already_set>(std::move(error));
  const auto raise = [](void* pointer) {
    std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(pointer))->restore();
    return -1;
  };
  if (Py_AddPendingCall(raise, kept.get()) == 0) {
    std::ignore = kept.release();
  } else {
    kept->discard_as_unraisable("crossdock's log");
  }
}

// Called with the backlog's lock.
void announce(Backlog& queue) {
  queue.waiting = true;
  if (queue.open && !queue.scheduled) queue.scheduled = schedule(catch_up_when_called);
}

void queue_line(LogLevel level, const std::string& text) {
  Backlog& queue = backlog();
  const std::scoped_lock lock(queue.mutex);
  // Chatter must not crowd out a warning.
  if (queue.lines.size() >= (level >= LogLevel::warning ? 2 : 1) * kMaxQueuedLines) return;
  queue.lines.emplace_back(level, text);
  announce(queue);
}

}  // namespace

void take_over_logging() {
  const auto unlock = [] { backlog().mutex.unlock(); };
  pthread_atfork([] { backlog().mutex.lock(); }, unlock, unlock);
  set_log_sink(queue_line);
}

std::shared_ptr<void> released_with_gil(void* pointer, void (*release)(void*)) {
  return {pointer, [release](void* dropped) {
            Backlog& queue = backlog();
            const std::scoped_lock lock(queue.mutex);
            queue.releases.emplace_back(dropped, release);
            announce(queue);
          }};
}

std::shared_ptr<void> keep_alive(py::object object) {
  return released_with_gil(object.release().ptr(), [](void* kept) { Py_DECREF(static_cast<PyObject*>(kept)); });
}

void catch_up() {
  Backlog& queue = backlog();
  if (!queue.waiting.load(std::memory_order_relaxed)) return;
  // A release may destroy an object that calls this again, and so on down the whole queue.
  thread_local bool releasing = false;
  if (std::exchange(releasing, true)) return;
  const py::error_scope keep_any_error;
  // One at a time: a release may give up the GIL, and a thread that then comes here must find the rest.
  std::unique_lock lock(queue.mutex);
  while (!queue.releases.empty()) {
    const auto [pointer, release] = queue.releases.front();
    queue.releases.pop_front();
    lock.unlock();
    release(pointer);
    lock.lock();
  }
  releasing = false;
  queue.waiting = false;
  const auto lines = std::exchange(queue.lines, {});
  lock.unlock();
  for (const auto& [level, text] : lines) {
    try {
      py::module_::import("logging")
          .attr("getLogger")("crossdock")
          .attr("log")(static_cast<int>(level), "%s", text_of(text));
    } catch (py::error_already_set& error) {
      // logging keeps its handlers' errors to itself, so this is from a signal handler, and belongs to the program.
      raise_soon(std::move(error));
    }
  }
}

void stop_scheduling() {
  const std::scoped_lock lock(backlog().mutex);
  backlog().open = false;
}

void WithoutGil::check_signals() const {
  std::optional<py::error_already_set> raised;
  take_gil();
  if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) raised.emplace();
  PyEval_SaveThread();
  if (raised) throw std::move(*raised);
}

void WithoutGil::take_gil() const {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    // Python ends a daemon thread here at exit. Unwinding on would drop references without the GIL.
    for (;;) pause();
  }
}

void close_and_release(const std::function<void()>& close) {
  try {
    interruptibly(close);
  } catch (const Error&) {
    catch_up();
    throw;
  }
  catch_up();
}

Duration patience_of(const py::handle& timeout) {
  if (timeout.is_none()) return Duration::max();
  const double seconds = PyFloat_AsDouble(timeout.ptr());
  if (seconds == -1 && PyErr_Occurred()) throw py::error_already_set();
  if (!(seconds >= 0)) throw py::value_error("timeout must be a number of seconds, not below 0");
  return seconds > 1e9 ? Duration::max() : std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

bool wait_in_turns(Duration patience, const std::function<bool(Duration)>& wait) {
  for (const auto began = std::chrono::steady_clock::now();;) {
    const Duration left = std::max<Duration>(patience - (std::chrono::steady_clock::now() - began), 0s);
    const Duration turn = std::min<Duration>(left, 50ms);
    const bool met = without_gil([&] { return wait(turn); });
    catch_up();
    if (met || turn == left) return met;
    if (PyErr_CheckSignals() != 0 || Py_MakePendingCalls() != 0) throw py::error_already_set();
  }
}

}  // namespace crossdock::python
