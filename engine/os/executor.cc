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

constexpr std::uint64_t kDoorbell = 1;
constexpr std::uint64_t kAlarm = 2;

thread_local const Executor* executor_of_thread = nullptr;

bool watch(const Fd& epoll, int operation, int fd, std::uint32_t events, std::uint64_t id) {
  epoll_event event{events, {.u64 = id}};
  return epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

/// Threads started in its scope leave signals to the application's own.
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

void log_escape(const std::exception& error) {
  log(LogLevel::error, fmt::format("a background task failed: {}", error.what()));
}

}  // namespace

std::thread start_thread(const char* name, std::function<void()> life) {
  const SignalsBlocked blocked;
  try {
    return std::thread([name, life = std::move(life)] {
      pthread_setname_np(pthread_self(), name);
      life();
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
        log_escape(error);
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
  if (sleepers) executor_.rouse();
}

void Task::run_here() {
  if (executor_.seize(*this)) {
    executor_.release(*this, Executor::take_step(*this));
  } else {
    wake();
  }
}

bool Task::help(const std::function<bool()>& done, Instant deadline) {
  if (!executor_.seize(*this)) return false;
  {
    const std::scoped_lock lock(executor_.mutex_);
    executor_.arm(*this, 0);  // or the event that this thread awaits would wake another as well
  }
  Next next = Executor::take_step(*this);
  while (next.kind != Next::Kind::finished && !done() && Clock::now() < deadline) {
    if (next.kind == Next::Kind::sleep) sched_yield();
    next = Executor::take_step(*this);
  }
  executor_.release(*this, next);
  return true;
}

Executor::Executor(const char* name, unsigned threads, const Around& around)
    : epoll_(epoll_create1(EPOLL_CLOEXEC), "create an event loop"),
      doorbell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event loop"),
      alarm_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "create an event loop"),
      last_id_(kAlarm),
      posted_(std::make_shared<PostedFunctions>(*this)) {
  if (!watch(epoll_, EPOLL_CTL_ADD, doorbell_.get(), EPOLLIN | EPOLLET, kDoorbell) ||
      !watch(epoll_, EPOLL_CTL_ADD, alarm_.get(), EPOLLIN | EPOLLET, kAlarm)) {
    throw SystemError("create an event loop");
  }
  try {
    while (threads_.size() < threads) {
      threads_.push_back(start_thread(name, [this, around] { around ? around([this] { serve(); }) : serve(); }));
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
  {
    const std::scoped_lock lock(mutex_);
    stopped_ = true;
  }
  rouse();
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();

  // Destroyed after the lock is released: a task's destructor may wake another.
  decltype(tasks_) tasks;
  decltype(ready_) ready;
  {
    Lock lock(mutex_);
    all_released_.wait(lock, [this] { return running_ == 0; });
    tasks.swap(tasks_);
    ready.swap(ready_);
    timers_.clear();
  }
  posted_->close();
}

void Executor::rouse() const { eventfd_write(doorbell_.get(), 1); }

bool Executor::owns_this_thread() const { return executor_of_thread == this; }

void Executor::serve() {
  executor_of_thread = this;
  Lock lock(mutex_);
  while (!stopped_) {
    // While a thread sleeps, it is the one that listens for events.
    if (ready_.empty() || sleepers_ == 0) collect_events(lock, ready_.empty());
    if (ready_.empty() || stopped_) continue;
    std::shared_ptr<Task> task = std::move(ready_.front());
    ready_.pop_front();
    task->state_ = Task::State::running;
    ++running_;
    const bool more = !ready_.empty() && sleepers_ > 0;
    lock.unlock();

    if (more) rouse();
    Next next = take_step(*task);
    if (next.kind == Next::Kind::again) {
      // Queued here, so that no sleeper is roused for work that this thread will take.
      lock.lock();
      task->state_ = Task::State::queued;
      ready_.push_back(std::move(task));
      --running_;
      continue;
    }
    release(*task, next);
    task.reset();
    lock.lock();
  }
  rouse();  // one ring wakes one thread, so each passes it on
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
    if (id == kAlarm) {
      const Instant now = Clock::now();
      while (!timers_.empty() && timers_.begin()->first <= now) {
        Task& task = *timers_.begin()->second;
        set_timer(task, kNever);
        enqueue(task);
      }
      alarm_time_ = kNever;
      if (!timers_.empty()) set_alarm(timers_.begin()->first);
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

bool Executor::seize(Task& task) {
  const std::scoped_lock lock(mutex_);
  if (stopped_ || (task.state_ != Task::State::idle && task.state_ != Task::State::queued)) return false;
  if (task.id_ == 0) tasks_.emplace(task.id_ = ++last_id_, task.shared_from_this());
  if (task.state_ == Task::State::queued) std::erase(ready_, task.shared_from_this());
  task.state_ = Task::State::running;
  ++running_;
  return true;
}

Next Executor::take_step(Task& task) noexcept {
  try {
    return task.step();
  } catch (const std::exception& error) {
    log_escape(error);
    return Next::at(Clock::now() + 100ms);  // most likely memory ran out, and will come back
  }
}

// The caller holds a reference to the task, so it is not destroyed under the lock.
void Executor::release(Task& task, const Next& next) {
  const std::scoped_lock lock(mutex_);
  const bool again = next.kind == Next::Kind::again || task.state_ == Task::State::woken;
  task.state_ = Task::State::idle;
  if (next.kind == Next::Kind::finished) {
    task.state_ = Task::State::finished;
    set_timer(task, kNever);
    tasks_.erase(task.id_);
  } else if (again) {
    enqueue(task);
    if (sleepers_ > 0) rouse();
  } else {
    if (next.fd >= 0) task.fd_ = next.fd;
    arm(task, next.events);
    set_timer(task, next.until);
  }
  if (--running_ == 0 && stopped_) all_released_.notify_all();
}

// Descriptors are never removed: closing does that, and one that was handed to another task is re-armed for it.
void Executor::arm(Task& task, std::uint32_t events) {
  if (events == task.armed_) return;
  task.armed_ = events;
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
  if (time < alarm_time_) set_alarm(time);
}

void Executor::set_alarm(Instant time) {
  alarm_time_ = time;
  const auto nanoseconds = std::max<Duration>(time.time_since_epoch(), 1ns).count();
  const itimerspec setting{{}, {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
  timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace crossdock::os
