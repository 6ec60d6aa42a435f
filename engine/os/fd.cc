#include "engine/os/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <system_error>
#include <vector>

#include "engine/os/text.h"

namespace crossdock::os {
namespace {

std::atomic<std::uint32_t> fork_count{0};

struct OpenDescriptors {
  std::mutex mutex;
  std::vector<bool> open;
};

// The set is never destroyed, because engine threads may outlive static destructors.
OpenDescriptors& descriptors() {
  static auto* const all = new OpenDescriptors;
  return *all;
}

void close_all_in_child() {
  OpenDescriptors& all = descriptors();
  for (std::size_t number = 0; number < all.open.size(); ++number) {
    if (all.open[number]) close(static_cast<int>(number));
  }
  all.open.clear();
  ++fork_count;
  all.mutex.unlock();
}

__attribute__((constructor)) void handle_forks() {
  pthread_atfork([] { descriptors().mutex.lock(); }, [] { descriptors().mutex.unlock(); }, close_all_in_child);
}

std::string explain(std::string_view doing, int number) {
  return fmt::format("cannot {}: {}{}", doing, std::generic_category().message(number),
                     number == EMFILE ? " (raise the limit with ulimit -n)" : "");
}

}  // namespace

SystemError::SystemError(std::string_view doing, int number)
    : Error(Fault::failed, explain(doing, number)), number_(number) {}

ForkGuard::ForkGuard() : forks_(fork_count.load(std::memory_order_relaxed)) {}

bool ForkGuard::inherited() const { return forks_ != fork_count.load(std::memory_order_relaxed); }

Fd::Fd(int result, std::string_view doing) : number_(result) {
  if (result < 0) throw SystemError(doing);
  OpenDescriptors& all = descriptors();
  const std::scoped_lock lock(all.mutex);
  const auto index = static_cast<std::size_t>(result);
  if (all.open.size() <= index) all.open.resize(2 * index + 1);
  all.open[index] = true;
}

Fd::~Fd() {
  if (number_ < 0 || fork_guard_.inherited()) return;
  OpenDescriptors& all = descriptors();
  const std::scoped_lock lock(all.mutex);
  all.open[static_cast<std::size_t>(number_)] = false;
  close(number_);
}

Fd Fd::duplicate() const { return {fcntl(number_, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor"}; }

}  // namespace crossdock::os
