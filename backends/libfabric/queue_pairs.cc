#include "backends/libfabric/queue_pairs.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <set>

#include "backends/libfabric/connection.h"

namespace crossdock::libfabric {
namespace {

// The task leaves the connection to a user who has called this recently, so that one event doesn't wake two threads.
constexpr Duration kYieldTime = 500us;
// The same for a user who takes no immediates. Such a user waits for its own completions, and so polls or arms anyway.
constexpr Duration kYieldTimeForRail = 10ms;
// Where the provider serves a rail in software, the next slice most likely comes sooner than a thread could wake.
constexpr Duration kServingSpin = 500us;
// A provider also has work that no event announces, such as sending again what the peer had no room for. So the task
// looks at this interval too, while anything is outstanding and for a while after each event.
constexpr Duration kTick = 1ms;
constexpr Duration kTicksAfterEvent = 20ms;
// EFA, Slingshot and TCP control congestion themselves. This keeps 400 Gb/s busy over a round trip of 80 µs.
constexpr std::uint64_t kWindowBytes = 4 << 20;
// Slices are joined into operations of 1 MiB, and a rail that has gone to sleep is woken by way of a second thread.
constexpr Duration kRailSpin = 500us;

/// A Completion's reason must outlive its queue pairs, so each distinct reason is kept for good.
const char* lasting_copy(const char* reason) {
  constexpr std::size_t kMaxReasons = 256;
  static auto* const mutex = new std::mutex;
  static auto* const reasons = new std::set<std::string, std::less<>>;
  const std::scoped_lock lock(*mutex);
  if (reasons->size() == kMaxReasons && !reasons->contains(reason)) return "an operation of libfabric has failed";
  return reasons->emplace(reason).first->c_str();
}

/// Shares a Connection between its user and the background. It outlives the queue pairs until its last step, because
/// the executor may still be watching the endpoint's descriptor.
class ProgressTask final : public os::Task, public RegionUser {
 public:
  ProgressTask(os::Executor& threads, Device& device, std::shared_ptr<RegionTable> regions, const QueueOptions& options)
      : Task(threads),
        yield_time_(options.receives > 0 ? kYieldTime : kYieldTimeForRail),
        connection_(device, std::move(regions), options) {
    if (!options.served) event_fd_ = os::Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an event");
  }

  const std::string& address() const { return connection_.address(); }

  void connect(std::string_view address) {
    const std::scoped_lock lock(mutex_);
    connection_.connect(address, std::static_pointer_cast<ProgressTask>(shared_from_this()));
    connected_ = true;
    wake();
  }

  void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> sges,
            std::optional<std::uint32_t> immediate) {
    const std::scoped_lock lock(mutex_);
    attempt([&] { connection_.post(queue, chain, sges, immediate); });
    note_call();
  }

  std::size_t poll(std::span<Completion> out) {
    const std::scoped_lock lock(mutex_);
    attempt([&] { connection_.advance(); });
    note_call();
    std::size_t count = connection_.take_completions(out);
    if (failure_ && count < out.size()) out[count++] = {.kind = Completion::Kind::failed, .reason = failure_};
    return count;
  }

  int arm() {
    const std::scoped_lock lock(mutex_);
    eventfd_t ignored = 0;
    if (std::exchange(signalled_, false)) eventfd_read(event_fd_.get(), &ignored);
    armed_ = true;
    if (std::exchange(yielding_, false)) wake();
    return event_fd_.get();
  }

  void unbind(MemoryKey handle) override {
    const std::scoped_lock lock(mutex_);
    connection_.unbind(handle);
  }

  // `cxi` may take seconds to close an endpoint, and a step that waited for the lock would hold up other peers.
  void close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    connection_.unbind_all();
    lock.unlock();
    connection_.close();
    wake();
  }

 private:
  /// Runs the function unless the connection is out of use, and tells an armed user of any completion.
  void attempt(const auto& function) {
    try {
      if (connected_ && !failure_) function();
    } catch (const std::exception& error) {
      failure_ = lasting_copy(error.what());
    }
    if (armed_ && (failure_ || connection_.has_completions())) {
      armed_ = false;
      signalled_ = true;
      eventfd_write(event_fd_.get(), 1);
    }
  }

  void note_call() {
    last_call_ = last_event_ = Clock::now();
    if (next_tick_ != kNever || connection_.idle()) return;
    next_tick_ = {};
    wake();
  }

  /// Serving a read or a write makes no completion, so only the descriptor shows that the peer is active.
  bool keeps_spinning(int fd) {
    pollfd events{fd, POLLIN, 0};
    const bool readable = ::poll(&events, 1, 0) > 0;
    if (readable) last_event_ = Clock::now();
    if (!readable && Clock::now() - last_event_ >= kServingSpin) return false;
    if (!readable) sched_yield();
    return true;
  }

  os::Next step() override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return os::Next::finished();
    const Instant now = Clock::now();
    const bool slept = std::exchange(sleeping_, false);
    yielding_ = !armed_ && now < last_call_ + yield_time_;
    if (yielding_) return os::Next::at(last_call_ + yield_time_);

    const int fd = connection_.endpoint().wait_fd();
    bool busy = false;
    attempt([&] { busy = connection_.advance() || (fd >= 0 && !connection_.endpoint().may_sleep()); });
    if (failure_ || !connected_) return {};
    if (busy || (fd >= 0 && slept && now < next_tick_)) last_event_ = now;
    if (busy || (!event_fd_ && fd >= 0 && keeps_spinning(fd))) return os::Next::again();

    if (fd < 0) {
      next_tick_ = now + poll_interval(now - last_event_);
    } else if (connection_.idle() && now - last_event_ > kTicksAfterEvent) {
      next_tick_ = kNever;
    } else if (next_tick_ <= now || next_tick_ == kNever) {
      next_tick_ = now + kTick;
    }
    sleeping_ = true;
    return {.fd = fd, .events = fd < 0 ? 0U : EPOLLIN, .until = next_tick_};
  }

  const Duration yield_time_;
  std::mutex mutex_;  ///< Guards all the members below.
  Connection connection_;
  os::Fd event_fd_;
  const char* failure_ = nullptr;
  Instant last_call_;
  Instant last_event_;
  Instant next_tick_;  ///< A step before this time is due to an event.
  bool connected_ = false;
  bool closed_ = false;
  bool armed_ = false;
  bool signalled_ = false;
  bool yielding_ = false;
  bool sleeping_ = false;
};

class EndpointQueuePairs final : public QueuePairs {
 public:
  EndpointQueuePairs(Device& device, std::shared_ptr<RegionTable> regions, std::shared_ptr<os::Executor> threads,
                     const QueueOptions& options)
      : threads_(std::move(threads)),
        task_(std::make_shared<ProgressTask>(*threads_, device, std::move(regions), options)),
        limits_{.depth = options.depth,
                .sges = device.info().sges,
                .request_bytes = device.info().request_bytes,
                .writes_complete_when_visible = true,
                .window_bytes = kWindowBytes,
                .spin = kRailSpin} {}
  ~EndpointQueuePairs() override { task_->close(); }

  QueueLimits limits() const override { return limits_; }
  std::string address() const override { return task_->address(); }
  void connect(std::string_view address) override { task_->connect(address); }
  void post(unsigned queue, std::span<const WorkRequest> chain, std::span<const Sge> sges,
            std::optional<std::uint32_t> immediate) override {
    task_->post(queue, chain, sges, immediate);
  }
  std::size_t poll(std::span<Completion> out) override { return task_->poll(out); }
  int arm() override { return task_->arm(); }

 private:
  std::shared_ptr<os::Executor> threads_;
  std::shared_ptr<ProgressTask> task_;
  QueueLimits limits_;
};

}  // namespace

std::unique_ptr<QueuePairs> make_queue_pairs(Device& device, std::shared_ptr<RegionTable> regions,
                                             std::shared_ptr<os::Executor> threads, const QueueOptions& options) {
  return std::make_unique<EndpointQueuePairs>(device, std::move(regions), std::move(threads), options);
}

}  // namespace crossdock::libfabric
