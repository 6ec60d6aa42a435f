// How the rate of 1 KiB writes grows when each of several threads writes, through one endpoint, to a peer of its own.
// Each peer is a process. It uses only the installed API, so it can be built against another installation too.
//
//   thread_scaling [THREADS]

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "crossdock/endpoint.h"

namespace {

using namespace crossdock;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr std::uint64_t kBytes = 1024;
constexpr auto kTurn = 100ms;
constexpr std::size_t kTurns = 7;

struct Case {
  const char* name;
  const char* transport;
  bool allocated;
  bool shared_source;
};

constexpr std::array kCases = {
    Case{"shm, allocated", "shm", true, false},
    Case{"shm, allocated, one source", "shm", true, true},
    Case{"shm, ordinary", "shm", false, false},
    Case{"tcp", "tcp", false, false},
};

EndpointOptions options_for(const Case& test) {
  return {.listen = "127.0.0.1", .transports = {{test.transport}}, .settings = {{"encrypt", "off"}}};
}

/// A process that exports 1 KiB, and serves it until it is killed.
class PeerProcess {
 public:
  explicit PeerProcess(const Case& test) {
    std::array<int, 2> ends{};
    if (pipe(ends.data()) == 0) pid_ = fork();
    if (pid_ < 0) throw std::runtime_error("cannot start a peer");
    if (pid_ == 0) serve(test, ends[1]);
    close(ends[1]);
    ticket_.resize(4096);
    ticket_.resize(static_cast<std::size_t>(std::max<ssize_t>(read(ends[0], ticket_.data(), ticket_.size()), 0)));
    close(ends[0]);
  }
  ~PeerProcess() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  PeerProcess(const PeerProcess&) = delete;
  PeerProcess& operator=(const PeerProcess&) = delete;

  const std::string& ticket() const { return ticket_; }

 private:
  [[noreturn]] static void serve(const Case& test, int out) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    Endpoint endpoint(options_for(test));
    std::vector<char> ordinary(kBytes);
    const std::string ticket =
        endpoint.export_span(test.allocated ? endpoint.allocate(kBytes)
                                            : endpoint.register_memory({.data = ordinary.data(), .nbytes = kBytes}));
    if (write(out, ticket.data(), ticket.size()) < 0) _exit(1);
    for (;;) pause();
  }

  pid_t pid_ = -1;
  std::string ticket_;
};

struct Sender {
  Region source;
  Remote target;
};

/// The writes a second of these senders together, each on a thread of its own.
double rate_of(Endpoint& endpoint, std::span<const Sender> senders) {
  std::atomic<bool> stop = false;
  std::atomic<std::uint64_t> total = 0;
  std::barrier start(std::ssize(senders) + 1);
  std::vector<std::jthread> threads;
  for (const Sender& sender : senders) {
    threads.emplace_back([&] {
      start.arrive_and_wait();
      std::uint64_t count = 0;
      for (; !stop.load(std::memory_order_relaxed); ++count) endpoint.write(sender.source, sender.target).wait();
      total += count;
    });
  }
  start.arrive_and_wait();
  const auto began = Clock::now();
  std::this_thread::sleep_for(kTurn);
  stop = true;
  threads.clear();
  return static_cast<double>(total) / std::chrono::duration<double>(Clock::now() - began).count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void measure(const Case& test, std::size_t threads) {
  std::vector<std::unique_ptr<PeerProcess>> peers;
  while (peers.size() < threads) peers.push_back(std::make_unique<PeerProcess>(test));
  Endpoint endpoint(options_for(test));
  std::vector<Sender> senders;
  for (const auto& peer : peers) {
    const bool shares = test.shared_source && !senders.empty();
    senders.push_back({shares ? senders.front().source : endpoint.allocate(kBytes), endpoint.open(peer->ticket())});
  }
  rate_of(endpoint, senders);

  std::vector<double> one;
  std::vector<double> all;
  while (one.size() < kTurns) {
    one.push_back(rate_of(endpoint, std::span(senders).first(1)));
    all.push_back(rate_of(endpoint, senders));
  }
  std::printf("%-28s %12.0f %12.0f %7.2f\n", test.name, median(one), median(all), median(all) / median(one));
  std::fflush(stdout);
}

}  // namespace

int main(int argc, char** argv) try {
  const std::size_t threads = argc > 1 ? std::stoul(argv[1]) : 8;
  if (threads == 0) throw std::invalid_argument("there must be at least one thread");
  std::printf("%-28s %12s %4zu threads %7s\n", "writes a second", "1 thread", threads, "ratio");
  for (const Case& test : kCases) measure(test, threads);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
