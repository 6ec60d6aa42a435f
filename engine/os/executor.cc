#include "engine/os/executor.h"

#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <array>
#include <csignal>

#include "engine/os/log.h"
#include "engine/os/text.h"

namespace crossdock::os {
namespace {

// Epoll knows the executor's own descriptors by these ids. The ids of tasks follow them.
constexpr std::uint64_t kWakeupId = 1;
constexpr std::uint64_t kTimerId = 2;

thread_local const Executor* executor_of_thread = nullptr;

bool watch(const Fd& epoll, int operation, int fd, std::uint32_t events, std::uint64_t id) {
  epoll_event event{events, {.u64 = id}};
  return epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

/// Blocks asynchronous signals while it lives. A thread that is started meanwhile inherits the mask.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

void log_uncaught(const std::exception& error) {
  log(LogLevel::error, fmt::format("a background task failed: {}", error.what()));
}

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw SystemError("start a thread", error.code().value());
  }
}

Next Next::poll(Instant since, Duration spin) {
  const Instant now = Clock::now();
  if (now - since >= spin) return at(now + poll_interval(now - since));
  sched_yield();
  return again();
}

class Executor::PostedFunctions final : public Task {
 public:
  using Task::Task;

  void add(std::function<void()> function) {
    const std::scoped_lock lock(mutex_);
    if (open_) waiting_.push_back(std::move(function));
  }

  void close() {
    std::vector<std::function<void()>> dropped;
    const std::scoped_lock lock(mutex_);
    open_ = false;
    dropped.swap(waiting_);
  }

 private:
  Next step() override {
    std::vector<std::function<void()>> batch;
    {
      const std::scoped_lock lock(mutex_);
      batch.swap(waiting_);
    }
    for (auto& function : batch) {
      try {
        std::exchange(function, nullptr)();
      } catch (const std::exception& error) {
        log_uncaught(error);
      }
    }
    return {};
  }

  std::mutex mutex_;
  std::vector<std::function<void()>> waiting_;
  bool open_ = true;
};

void Task::wake() {
  bool sleepers = false;
  {
    const std::scoped_lock lock(executor_.mutex_);
    sleepers = state_ == State::idle && executor_.sleepers_ > 0;
    executor_.enqueue(*this);
  }
  if (sleepers) executor_.wake_one_thread();
}

void Task::run_here() {
  if (executor_.try_begin_turn(*this)) {
    executor_.end_turn(*this, Executor::run_step(*this));
  } else {
    wake();
  }
}

bool Task::help(const std::function<bool()>& done, Instant deadline) {
  if (!executor_.try_begin_turn(*this)) return false;
  executor_.arm(*this, 0);  // Otherwise the event that this thread awaits would wake another thread too.
  Next next = Executor::run_step(*this);
  while (next.kind != Next::Kind::finished && !done() && Clock::now() < deadline) {
    if (next.kind == Next::Kind::sleep && yields_while_helped()) sched_yield();
    next = Executor::run_step(*this);
  }
  executor_.end_turn(*this, next);
  return true;
}

Executor::Executor(const char* name, unsigned threads, const ThreadWrapper& wrapper)
    : epoll_(epoll_create1(EPOLL_CLOEXEC), "create an event loop"),
      wakeup_fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event loop"),
      timer_fd_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create an event loop"),
      last_id_(kTimerId),
      posted_(std::make_shared<PostedFunctions>(*this)) {
  if (!watch(epoll_, EPOLL_CTL_ADD, wakeup_fd_.get(), EPOLLIN | EPOLLET, kWakeupId) ||
      !watch(epoll_, EPOLL_CTL_ADD, timer_fd_.get(), EPOLLIN | EPOLLET, kTimerId)) {
    throw SystemError("create an event loop");
  }
  try {
    while (threads_.size() < threads) {
      threads_.push_back(
          start_thread(name, [this, wrapper] { wrapper ? wrapper([this] { run_event_loop(); }) : run_event_loop(); }));
    }
  } catch (const SystemError&) {
    stop();
    throw;
  }
}

void Executor::post(std::function<void()> function) {
  posted_->add(std::move(function));
  posted_->wake();
}

void Executor::stop() {
  stop_threads();
  posted_->close();
}

void Executor::stop_threads() {
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  wake_one_thread();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();

  // The tasks are destroyed after the lock is released, because a task's destructor may wake another task.
  decltype(tasks_) tasks;
  decltype(ready_) ready;
  {
    Lock lock(mutex_);
    all_turns_ended_.wait(lock, [this] { return running_ == 0; });
    tasks.swap(tasks_);
    ready.swap(ready_);
    timers_.clear();
  }
}

void Executor::wake_one_thread() const { eventfd_write(wakeup_fd_.get(), 1); }

bool Executor::owns_this_thread() const { return executor_of_thread == this; }

void Executor::run_event_loop() {
  executor_of_thread = this;
  Lock lock(mutex_);
  while (!stopped_) {
    // A sleeping thread listens for events, so a busy thread polls for them only when no thread sleeps.
    if (ready_.empty() || sleepers_ == 0) collect_events(lock, ready_.empty());
    if (ready_.empty() || stopped_) continue;
    std::shared_ptr<Task> task = std::move(ready_.front());
    ready_.pop_front();
    task->state_ = Task::State::running;
    ++running_;
    const bool more = !ready_.empty() && sleepers_ > 0;
    lock.unlock();

    if (more) wake_one_thread();
    Next next = run_step(*task);
    if (next.kind == Next::Kind::again) {
      // The task is queued without `end_turn`, which would wake a sleeper for a step that this thread is about to run.
      lock.lock();
      task->state_ = Task::State::queued;
      ready_.push_back(std::move(task));
      --running_;
      continue;
    }
    end_turn(*task, next);
    task.reset();
    lock.lock();
  }
  wake_one_thread();  // One write wakes only one thread, so each thread wakes the next as it exits.
}

void Executor::collect_events(Lock& lock, bool block) {
  std::array<epoll_event, 32> events;
  sleepers_ += block ? 1 : 0;
  lock.unlock();
  const int count = epoll_wait(epoll_.get(), events.data(), events.size(), block ? -1 : 0);
  lock.lock();
  sleepers_ -= block ? 1 : 0;

  for (int index = 0; index < count; ++index) {
    const std::uint64_t id = events[static_cast<std::size_t>(index)].data.u64;
    if (id == kTimerId) {
      const Instant now = Clock::now();
      while (!timers_.empty() && timers_.begin()->first <= now) {
        Task& task = *timers_.begin()->second;
        set_timer(task, kNever);
        enqueue(task);
      }
      timer_fd_expiry_ = kNever;
      if (!timers_.empty()) set_timer_fd(timers_.begin()->first);
    } else if (const auto found = tasks_.find(id); found != tasks_.end()) {
      found->second->armed_ = 0;
      enqueue(*found->second);
    }
  }
}

void Executor::enqueue(Task& task) {
  if (stopped_) return;
  if (task.state_ == Task::State::running) task.state_ = Task::State::woken;
  if (task.state_ != Task::State::idle) return;
  if (task.id_ == 0) tasks_.emplace(task.id_ = ++last_id_, task.shared_from_this());
  task.state_ = Task::State::queued;
  ready_.push_back(task.shared_from_this());
}

bool Executor::try_begin_turn(Task& task) {
  const std::scoped_lock lock(mutex_);
  if (stopped_ || (task.state_ != Task::State::idle && task.state_ != Task::State::queued)) return false;
  if (task.id_ == 0) tasks_.emplace(task.id_ = ++last_id_, task.shared_from_this());
  if (task.state_ == Task::State::queued) std::erase(ready_, task.shared_from_this());
  task.state_ = Task::State::running;
  ++running_;
  return true;
}

Next Executor::run_step(Task& task) noexcept {
  try {
    return task.step();
  } catch (const std::exception& error) {
    log_uncaught(error);
    return Next::at(Clock::now() + 100ms);  // Most likely memory ran out, so try again later.
  }
}

// The caller holds a reference to the task, so the task is not destroyed under the lock.
void Executor::end_turn(Task& task, const Next& next) {
  if (next.kind == Next::Kind::sleep) {
    // An event that comes before the lock is taken finds the task running, and marks it woken.
    if (next.fd >= 0) task.fd_ = next.fd;
    arm(task, next.events);
  }
  const std::scoped_lock lock(mutex_);
  const bool again = next.kind == Next::Kind::again || task.state_ == Task::State::woken;
  task.state_ = Task::State::idle;
  if (next.kind == Next::Kind::finished) {
    task.state_ = Task::State::finished;
    set_timer(task, kNever);
    tasks_.erase(task.id_);
  } else if (again) {
    enqueue(task);
    if (sleepers_ > 0) wake_one_thread();
  } else {
    set_timer(task, next.until);
  }
  if (--running_ == 0 && stopped_) all_turns_ended_.notify_all();
}

// A descriptor is never removed from epoll, because closing it does that. A descriptor that has been handed to another
// task is simply armed again with that task's id.
void Executor::arm(Task& task, std::uint32_t events) {
  if (task.armed_.exchange(events) == events) return;
  if (watch(epoll_, EPOLL_CTL_MOD, task.fd_, events | EPOLLONESHOT, task.id_)) return;
  if (!watch(epoll_, EPOLL_CTL_ADD, task.fd_, events | EPOLLONESHOT, task.id_)) {
    log(LogLevel::error, SystemError("watch a socket").what());
  }
}

void Executor::set_timer(Task& task, Instant time) {
  if (task.timer_ == time) return;
  if (task.timer_ != kNever) timers_.erase({task.timer_, &task});
  task.timer_ = time;
  if (time == kNever) return;
  timers_.emplace(time, &task);
  if (time < timer_fd_expiry_) set_timer_fd(time);
}

void Executor::set_timer_fd(Instant time) {
  timer_fd_expiry_ = time;
  const auto nanoseconds = std::max<Duration>(time.time_since_epoch(), 1ns).count();
  const itimerspec setting{{}, {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
  timerfd_settime(timer_fd_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace crossdock::os
