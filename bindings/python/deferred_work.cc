#include "bindings/python/deferred_work.h"

#include <pthread.h>

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "bindings/python/convert.h"
#include "crossdock/log.h"

#if PY_VERSION_HEX < 0x030C0000
// Before 3.12, Py_AddPendingCall finds the interpreter through the thread that holds the GIL, which may be exiting.
// NOLINTNEXTLINE(bugprone-reserved-identifier): CPython's name
extern "C" PyAPI_FUNC(int) _PyEval_AddPendingCall(PyInterpreterState*, int (*)(void*), void*);
#endif

namespace crossdock::python {
namespace {

constexpr std::size_t kMaxQueuedLines = 1000;

struct DeferredWork {
  std::mutex mutex;
  std::deque<std::pair<void*, void (*)(void*)>> releases;
  std::vector<std::pair<LogLevel, std::string>> lines;
  bool scheduled = false;  ///< Whether the interpreter has a pending call that will run the work.
  bool may_schedule = true;
};

// The queue is never destroyed, because an engine thread may outlive static destructors.
DeferredWork& deferred_work() {
  static auto* const queue = new DeferredWork;
  return *queue;
}

// The main thread runs pending calls between bytecodes, so a program that never calls crossdock again still frees its
// tensors. Before Python 3.12, the main thread notices a pending call only after it next takes the GIL.
int run_as_pending_call(void* /*unused*/) {
  {
    const std::scoped_lock lock(deferred_work().mutex);
    deferred_work().scheduled = false;
  }
  run_deferred();
  return 0;
}

bool schedule(int (*function)(void*)) {
#if PY_VERSION_HEX < 0x030C0000
  return _PyEval_AddPendingCall(PyInterpreterState_Main(), function, nullptr) == 0;
#else
  return Py_AddPendingCall(function, nullptr) == 0;
#endif
}

// Raises the error in the main thread, at its next bytecode.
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

// The caller holds the queue's mutex.
void schedule_run(DeferredWork& queue) {
  has_deferred_work = true;
  if (queue.may_schedule && !queue.scheduled) queue.scheduled = schedule(run_as_pending_call);
}

void queue_line(LogLevel level, const std::string& text) {
  DeferredWork& queue = deferred_work();
  const std::scoped_lock lock(queue.mutex);
  // Warnings have a higher limit, so that debug lines can't crowd them out.
  if (queue.lines.size() >= (level >= LogLevel::warning ? 2 : 1) * kMaxQueuedLines) return;
  queue.lines.emplace_back(level, text);
  schedule_run(queue);
}

}  // namespace

void take_over_logging() {
  const auto unlock = [] { deferred_work().mutex.unlock(); };
  pthread_atfork([] { deferred_work().mutex.lock(); }, unlock, unlock);
  set_log_sink(queue_line);
}

std::shared_ptr<void> released_with_gil(void* pointer, void (*release)(void*)) {
  return {pointer, [release](void* dropped) {
            DeferredWork& queue = deferred_work();
            const std::scoped_lock lock(queue.mutex);
            queue.releases.emplace_back(dropped, release);
            schedule_run(queue);
          }};
}

std::shared_ptr<void> keep_alive(py::object object) {
  return released_with_gil(object.release().ptr(), [](void* kept) { Py_DECREF(static_cast<PyObject*>(kept)); });
}

void drain_deferred_work() {
  DeferredWork& queue = deferred_work();
  // A release may destroy an object that calls this function again, which would recurse through the whole queue.
  thread_local bool releasing = false;
  if (std::exchange(releasing, true)) return;
  const py::error_scope keep_any_error;
  // Take one release at a time. A release may give up the GIL, and another thread must then find the rest in the queue.
  std::unique_lock lock(queue.mutex);
  while (!queue.releases.empty()) {
    const auto [pointer, release] = queue.releases.front();
    queue.releases.pop_front();
    lock.unlock();
    release(pointer);
    lock.lock();
  }
  releasing = false;
  has_deferred_work = false;
  const auto lines = std::exchange(queue.lines, {});
  lock.unlock();
  for (const auto& [level, text] : lines) {
    try {
      py::module_::import("logging")
          .attr("getLogger")("crossdock")
          .attr("log")(static_cast<int>(level), "%s", text_of(text));
    } catch (py::error_already_set& error) {
      // `logging` swallows its handlers' errors. So this error is from a signal handler, and the program must see it.
      raise_soon(std::move(error));
    }
  }
}

void stop_scheduling() {
  const std::scoped_lock lock(deferred_work().mutex);
  deferred_work().may_schedule = false;
}

}  // namespace crossdock::python
