#pragma once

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

/// A thread that leaves signals to the application's own.
std::thread start_thread(const char* name, std::function<void()> life);

/// When a task wants its next step. Being woken always brings one.
struct Next {
  enum class Kind : std::uint8_t { sleep, again, finished };

  Kind kind = Kind::sleep;
  int fd = -1;  ///< The same for all of a task's life.
  std::uint32_t events = 0;
  Instant until = kNever;

  static Next again() { return {.kind = Kind::again}; }
  static Next finished() { return {.kind = Kind::finished}; }
  static Next at(Instant time) { return {.until = time}; }
  /// For what can only be polled, and has been awaited from `since`: spins for a while, then naps.
  static Next poll(Instant since, Duration spin);
};

/// WorkRequest done in short steps that never block, one step at a time. From its first wake until it finishes, its
/// executor keeps it alive.
class Task : public std::enable_shared_from_this<Task> {
 public:
  explicit Task(Executor& executor) : executor_(executor) {}
  virtual ~Task() = default;

  /// Makes sure that a step starts after this call. Safe under any lock.
  void wake();
  /// As `wake`, but takes the step on this thread if no other is under way.
  void run_here();
  /// Takes steps on this thread until `done` or the deadline, which saves two thread switches. Returns false at
  /// once if another thread is taking a step.
  bool help(const std::function<bool()>& done, Instant deadline);

 protected:
  virtual Next step() = 0;

 private:
  friend class Executor;
  enum class State : std::uint8_t { idle, queued, running, woken, finished };

  Executor& executor_;
  // All guarded by the executor's mutex.
  State state_ = State::idle;
  std::uint64_t id_ = 0;
  int fd_ = -1;
  std::uint32_t armed_ = 0;
  Instant timer_ = kNever;
};

/// Threads that run tasks, and sleep when there is nothing to do.
class Executor {
 public:
  /// Each thread calls `around`, if given, with its whole life as the argument.
  using Around = std::function<void(const std::function<void()>&)>;

  Executor(const char* name, unsigned threads, const Around& around = {});
  ~Executor() { stop(); }

  /// Runs the function soon, in order with others posted. Safe under any lock.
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

  /// Waits for steps under way, and drops every task. Later wakes do nothing.
  void stop();

 private:
  friend class Task;
  class PostedFunctions;
  using Lock = std::unique_lock<std::mutex>;

  void serve();
  void collect_events(Lock& lock, bool block);
  void enqueue(Task& task);
  bool seize(Task& task);
  static Next take_step(Task& task) noexcept;
  void release(Task& task, const Next& next);
  void arm(Task& task, std::uint32_t events);
  void set_timer(Task& task, Instant time);
  void set_alarm(Instant time);
  void rouse() const;

  Fd epoll_;
  Fd doorbell_;
  Fd alarm_;
  std::mutex mutex_;
  std::condition_variable all_released_;
  std::unordered_map<std::uint64_t, std::shared_ptr<Task>> tasks_;
  std::deque<std::shared_ptr<Task>> ready_;
  std::set<std::pair<Instant, Task*>> timers_;
  Instant alarm_time_ = kNever;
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
