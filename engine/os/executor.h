#pragma once

// The engine's thread pools, and the tasks that they run. A thread that waits for a task may also run that task itself.

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/os/clock.h"
#include "engine/os/fd.h"

namespace crossdock::os {

class Executor;

/// Starts a thread with asynchronous signals blocked, so that the application's own threads receive them.
std::thread start_thread(const char* name, std::function<void()> body);

/// What a task's step returns: when the next step should run. A wake brings the next step sooner.
struct Next {
  enum class Kind : std::uint8_t { sleep, again, finished };

  Kind kind = Kind::sleep;
  int fd = -1;  ///< A task must wait on the same descriptor throughout its life.
  std::uint32_t events = 0;
  Instant until = kNever;

  static Next again() { return {.kind = Kind::again}; }
  static Next finished() { return {.kind = Kind::finished}; }
  static Next at(Instant time) { return {.until = time}; }
  /// For an event that can only be polled, and has been awaited from `since`. The task spins for `spin`, and then
  /// sleeps between polls.
  static Next poll(Instant since, Duration spin);
};

/// Work that is done in short steps, of which only one runs at a time. A step may block only on an executor that is
/// meant for blocking calls. The executor keeps a task alive from its first wake until it finishes.
class Task : public std::enable_shared_from_this<Task> {
 public:
  explicit Task(Executor& executor) : executor_(executor) {}
  virtual ~Task() = default;

  /// Makes sure that a step starts after this call. Safe under any lock.
  void wake();
  /// As `wake`, but runs the step on this thread if no other thread is running one.
  void run_here();
  /// Runs steps on this thread until `done` or the deadline, which saves two thread switches. Returns false at once if
  /// another thread is running a step.
  bool help(const std::function<bool()>& done, Instant deadline);

 protected:
  virtual Next step() = 0;
  /// Whether a helping thread gives its core up between steps. On a busy machine it may then not run for milliseconds,
  /// and nor does the task.
  virtual bool yields_while_helped() const { return true; }

 private:
  friend class Executor;
  enum class State : std::uint8_t { idle, queued, running, woken, finished };  // `woken` means woken while running.

  Executor& executor_;
  // The executor's mutex guards these three.
  State state_ = State::idle;
  std::uint64_t id_ = 0;
  Instant timer_ = kNever;
  // Only the thread whose turn it is calls epoll for the task, and it holds no lock while it does.
  int fd_ = -1;
  std::atomic<std::uint32_t> armed_ = 0;  ///< The events that epoll is watching for on `fd_`.
};

/// Threads that run tasks, and sleep when there is nothing to do.
class Executor {
 public:
  /// If there is a wrapper, each thread calls it, and the wrapper calls its argument to run the thread's event loop.
  using ThreadWrapper = std::function<void(const std::function<void()>&)>;

  Executor(const char* name, unsigned threads, const ThreadWrapper& wrapper = {});
  ~Executor() { stop(); }

  /// Runs the function soon. Posted functions run one at a time, in order. Safe under any lock.
  void post(std::function<void()> function);
  /// Destroys the object on one of the executor's threads. Safe under any lock.
  template <class T>
  void discard(T object) {
    post([kept = std::make_shared<T>(std::move(object))] {});
  }

  /// Returns a pointer to the same object, whose last copy may be dropped under any lock: the object is then destroyed
  /// on one of the executor's threads. The executor must outlive the pointer. A forked child leaks the object.
  template <class T>
  std::shared_ptr<T> destroying_here(std::shared_ptr<T> object) {
    T* const address = object.get();
    return {address, [this, fork_guard = ForkGuard(), kept = new std::shared_ptr<T>(std::move(object))](T*) {
              if (!fork_guard.inherited()) post([owned = std::shared_ptr<std::shared_ptr<T>>(kept)] {});
            }};
  }

  /// Whether the calling thread is one of the executor's.
  bool owns_this_thread() const;

  /// Waits for the steps that are running, and drops every task. Later wakes do nothing.
  void stop();
  /// As `stop`, but it keeps what is posted or discarded, then and later, until `stop` drops that.
  void stop_threads();

 private:
  friend class Task;
  class PostedFunctions;
  using Lock = std::unique_lock<std::mutex>;

  void run_event_loop();
  void collect_events(Lock& lock, bool block);
  void enqueue(Task& task);
  /// Marks the task as running on the calling thread. Returns false if the task is running already, or has finished.
  bool try_begin_turn(Task& task);
  static Next run_step(Task& task) noexcept;
  /// Ends the calling thread's turn with the task, and schedules the task as `next` asks.
  void end_turn(Task& task, const Next& next);
  void arm(Task& task, std::uint32_t events);
  void set_timer(Task& task, Instant time);
  void set_timer_fd(Instant time);
  void wake_one_thread() const;

  Fd epoll_;
  Fd wakeup_fd_;  ///< An eventfd that wakes one sleeping thread.
  Fd timer_fd_;   ///< A timerfd that is set for the earliest of `timers_`.
  std::mutex mutex_;
  std::condition_variable all_turns_ended_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> tasks_;
  std::deque<std::shared_ptr<Task>> ready_;
  std::set<std::pair<Instant, Task*>> timers_;
  Instant timer_fd_expiry_ = kNever;
  std::uint64_t last_id_;
  unsigned sleepers_ = 0;
  unsigned running_ = 0;
  bool stopped_ = false;
  std::shared_ptr<PostedFunctions> posted_;
  std::vector<std::thread> threads_;
};

/// A task whose step is a function.
class FunctionTask final : public Task {
 public:
  FunctionTask(Executor& executor, std::function<Next()> function) : Task(executor), function_(std::move(function)) {}

 private:
  Next step() override { return function_(); }

  std::function<Next()> function_;
};

}  // namespace crossdock::os
