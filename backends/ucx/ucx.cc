#include "backends/ucx/ucx.h"

#include <atomic>
#include <map>

#include "backends/ucx/ucp.h"
#include "engine/os/fabrics.h"
#include "engine/os/interfaces.h"
#include "engine/os/module.h"
#include "engine/os/once.h"
#include "engine/os/signal_handlers.h"
#include "engine/os/text.h"
#include "engine/stream/fabric_setup.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxRemarks = 4096;

// Set once UCX has been started. UCX has one event thread for the whole process. A forked child has lost that thread,
// and UCX would not start another.
std::atomic<const os::ForkGuard*> started_in = nullptr;

void mark_started() {
  static const os::ForkGuard process;
  started_in = &process;
}

auto load_module() {
  static const auto entry = [] {
    // UCX installs handlers of its own, for debugging.
    const os::SignalHandlerGuard guard{SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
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

// UCX has no transport for Slingshot. InfiniBand and RoCE are left to `rdma`, since UCX would fall back on TCP just
// when those fail.
bool has_fabric_for_ucx(const os::Fabrics& fabrics) {
  return fabrics.efa || fabrics.gemini || (fabrics.rdma && !os::has_module("libcrossdock_verbs.so"));
}

// Where ucx ranks above tcp for the sake of a fabric, it must use that fabric or else leave the peer to tcp.
UcpOptions options_for(const Settings& settings, const os::Fabrics& fabrics) {
  const bool has_tcp = settings.transports.empty() || settings.asks_for("tcp");
  return {.forbids_tcp = has_tcp && has_fabric_for_ucx(fabrics), .polls = fabrics.efa || fabrics.gemini};
}

std::string describe_lanes(const std::set<UcpLane>& lanes) {
  std::vector<std::string> names;
  for (const UcpLane& lane : lanes) names.push_back(printable(lane.transport + "/" + lane.device));
  const bool only_tcp = std::ranges::all_of(lanes, [](const UcpLane& lane) { return lane.transport == "tcp"; });
  return lanes.empty() ? ""
                       : fmt::format("UCX {} {}", only_tcp ? "only uses sockets:" : "uses", fmt::join(names, ", "));
}

/// UCX is loaded and started only when a stream needs it, because UCX opens every interface, and hooks the allocator.
class Ucx final : public StreamBackend {
 public:
  explicit Ucx(const BackendContext& context)
      : StreamBackend("ucx", {.path = "stream",
                              .bulk_streams = static_cast<unsigned>(context.settings.threads),
                              .attempts = 2,
                              .may_stall = true,
                              .may_compress = true}),
        listen_(os::Address::parse(context.settings.listen, false)),
        ucp_options_(options_for(context.settings, os::Fabrics::find())),
        connect_pool_(context.connect_pool) {}

  std::string remark(const PeerInfo& peer) const override {
    const std::scoped_lock lock(mutex_);
    const auto found = remarks_.find(peer.incarnation);
    return found == remarks_.end() ? "" : found->second;
  }

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    const auto watcher = [this, incarnation = peer.incarnation](const std::set<UcpLane>& lanes) {
      const std::scoped_lock lock(mutex_);
      if (remarks_.size() == kMaxRemarks) remarks_.erase(remarks_.begin());
      remarks_[incarnation] = describe_lanes(lanes);
    };
    return dial_fabric(connect_pool_, greeting, "",
                       [this, watcher](std::string_view /*parameters*/) { return make_stream(watcher); });
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, FramedStream socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return accept_fabric(connect_pool_, std::move(socket),
                         [this](std::string_view /*parameters*/) { return make_stream({}); });
  }

  void stop() override { ucp_.reset(); }

 private:
  /// Runs on any thread of the connect pool.
  std::unique_ptr<FabricStream> make_stream(const UcpLaneWatcher& watcher) {
    try {
      std::unique_ptr<FabricStream> first;
      // The first worker is made alone, since UCX may finish setting the context up while it makes that worker.
      started_.run([&] {
        mark_started();
        ucp_options_.tcp = tcp_scope_of(listen_);
        if (!ucp_) load_module()(ucp_options_, ucp_);
        first = ucp_->make_stream(watcher);
      });
      return first ? std::move(first) : ucp_->make_stream(watcher);
    } catch (const Error& error) {
      throw Error(Fault::no_route, error.what());
    }
  }

  os::Address listen_;
  UcpOptions ucp_options_;
  os::Executor& connect_pool_;
  os::Once started_;
  std::shared_ptr<Ucp> ucp_;
  mutable std::mutex mutex_;                    ///< Guards `remarks_`.
  std::map<Incarnation, std::string> remarks_;  ///< The lanes of the last stream that was dialled to each peer.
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

bool ucx_only_sockets(const Settings& /*settings*/) { return !has_fabric_for_ucx(os::Fabrics::find()); }

std::unique_ptr<Backend> make_ucx(const BackendContext& context) { return std::make_unique<Ucx>(context); }

}  // namespace crossdock
