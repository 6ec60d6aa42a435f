#include "backends/ucx/ucx.h"

#include <array>
#include <atomic>
#include <csignal>

#include "backends/ucx/ucp.h"
#include "engine/os/interfaces.h"
#include "engine/os/module.h"
#include "engine/os/once.h"
#include "engine/os/text.h"
#include "engine/stream/fabric_setup.h"

namespace crossdock {
namespace {

/// Restores the application's signal handlers. When UCX is loaded, it replaces them with its own, for debugging.
class SignalHandlerGuard {
 public:
  SignalHandlerGuard() {
    for (std::size_t index = 0; index < kSignals.size(); ++index) sigaction(kSignals[index], nullptr, &before_[index]);
  }
  ~SignalHandlerGuard() {
    for (std::size_t index = 0; index < kSignals.size(); ++index) sigaction(kSignals[index], &before_[index], nullptr);
  }

 private:
  static constexpr std::array kSignals = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};

  std::array<struct sigaction, kSignals.size()> before_{};
};

// Set once UCX has been started. UCX has one event thread for the whole process. A forked child has lost that thread,
// and UCX would not start another.
std::atomic<const os::ForkGuard*> started_in = nullptr;

void mark_started() {
  static const os::ForkGuard process;
  started_in = &process;
}

auto load_module() {
  static const auto entry = [] {
    const SignalHandlerGuard guard;
    try {
      return reinterpret_cast<decltype(&crossdock_start_ucp)>(os::module_entry(kUcpModule, "crossdock_start_ucp"));
    } catch (const std::runtime_error& error) {
      throw Error(Fault::no_route, fmt::format("{}; install UCX, or the wheel libucx-cu13", error.what()));
    }
  }();
  return entry;
}

UcpTcpScope tcp_scope_of(const os::Address& listen) {
  if (listen.is_wildcard()) return {};
  return {listen.host(), os::interface_with_first_address(listen.host()), listen.is_ipv6()};
}

/// UCX is loaded and started only when a stream needs it, because UCX opens every interface, and hooks the allocator.
class Ucx final : public StreamBackend {
 public:
  explicit Ucx(const BackendContext& context)
      : StreamBackend("ucx", {.path = "stream",
                              .bulk_streams = static_cast<unsigned>(context.settings.threads),
                              .attempts = 2,
                              .may_stall = true}),
        listen_(os::Address::parse(context.settings.listen, false)),
        connect_pool_(context.connect_pool) {}

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    return dial_fabric(connect_pool_, peer, greeting, "",
                       [this](std::string_view /*parameters*/) { return make_stream(); });
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return accept_fabric(connect_pool_, std::move(socket),
                         [this](std::string_view /*parameters*/) { return make_stream(); });
  }

  void stop() override { ucp_.reset(); }

 private:
  /// Runs on any thread of the connect pool.
  std::unique_ptr<FabricStream> make_stream() {
    try {
      std::unique_ptr<FabricStream> first;
      // The first worker is made alone, since UCX may finish setting the context up while it makes that worker.
      started_.run([&] {
        mark_started();
        if (!ucp_) load_module()(tcp_scope_of(listen_), ucp_);
        first = ucp_->make_stream();
      });
      return first ? std::move(first) : ucp_->make_stream();
    } catch (const Error& error) {
      throw Error(Fault::no_route, error.what());
    }
  }

  os::Address listen_;
  os::Executor& connect_pool_;
  os::Once started_;
  std::shared_ptr<Ucp> ucp_;
};

}  // namespace

std::string ucx_unavailable_reason(const Settings& /*settings*/, bool thorough) {
  if (!os::has_module(kUcpModule)) {
    return "crossdock was built without UCX; install its headers (libucx-dev, or the wheel libucx-cu13), and then "
           "crossdock again";
  }
  if (const os::ForkGuard* process = started_in; process && process->inherited()) {
    return "UCX was started before this process was forked";
  }
  try {
    if (thorough) load_module();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

// UCX has no transport for Slingshot, and its transports for EFA lack the events that a worker sleeps on.
bool ucx_only_sockets(const os::Fabrics& fabrics) { return !fabrics.gemini; }

std::unique_ptr<Backend> make_ucx(const BackendContext& context) { return std::make_unique<Ucx>(context); }

}  // namespace crossdock
