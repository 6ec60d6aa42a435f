// The entry points of libplugin_CROSSDOCK.so, the NIXL backend. Each NIXL agent gets one endpoint. NIXL may call the
// backend from several threads at once, with no lock.

#include <stdexcept>

#include "bindings/nixl/affinity.h"
#include "bindings/nixl/remote_agents.h"
#include "bindings/nixl/request.h"
#include "bindings/nixl/status.h"
#include "crossdock/info.h"
#include "crossdock/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::nixl {
namespace {

// NIXL ignores the status of a deregistration, and its caller then frees the memory. So the backend must keep waiting
// for a frozen peer, rather than time out.
void close_when_fenced(const Region& region) {
  for (;;) {
    try {
      return region.close();
    } catch (const Error& error) {
      if (error.fault() != Fault::timeout) throw;
      print(LogLevel::warning, fmt::format("deregistering waits until the peer resumes or dies: {}", error.what()));
    }
  }
}

Range range_of(const Blob& blob, Segment segment) { return {segment, blob.device, blob.address, blob.length}; }

class Backend final : public Engine {
 public:
  explicit Backend(const Init& init) : Engine(init) {
    failed_to_start_ = Status::success != to_status([&] {
                         const WideAffinity affinity;
                         endpoint_.emplace(EndpointOptions{.name = init.local_agent,
                                                           .settings = {parameters_.begin(), parameters_.end()}});
                         connection_ticket_ = endpoint_->export_named({});
                       });
  }

  // Close the endpoint while `agents_` still holds its transfers. Closing cancels those, but waits for dropped ones.
  ~Backend() override {
    endpoint_.reset();
    to_status([this] { agents_.close(); });
  }

  Status registerMem(const Blob& blob, const Segment& segment, Metadata*& made) override {
    if (segment != Segment::dram && segment != Segment::vram) return Status::not_supported;
    return to_status([&] { made = registry_.add(*endpoint_, range_of(blob, segment)); });
  }

  Status deregisterMem(Metadata* metadata) override {
    return to_status([&] { std::ranges::for_each(registry_.remove(metadata), close_when_fenced); });
  }

  Status getPublicData(const Metadata* metadata, std::string& bytes) override {
    return to_status([&] { bytes = local_range(metadata)->ticket; });
  }

  Status loadRemoteMD(const Blob& blob, const Segment& segment, const std::string& agent, Metadata*& made) override {
    return to_status([&] { made = registry_.load(agent, range_of(blob, segment), endpoint_->open(blob.metadata)); });
  }

  Status loadLocalMD(Metadata* metadata, Metadata*& made) override {
    return to_status([&] {
      const auto ours = local_range(metadata);
      made = registry_.load(local_agent_, ours->range, endpoint_->open(ours->ticket));
    });
  }

  Status unloadMD(Metadata* metadata) override {
    return to_status([&] { registry_.unload(metadata); });
  }

  Status getConnInfo(std::string& bytes) override {
    return to_status([&] { bytes = connection_ticket_; });
  }

  Status loadRemoteConnInfo(const std::string& agent, const std::string& bytes) override {
    return to_status([&] { agents_.add(agent, endpoint_->open(bytes)); });
  }

  Status connect(const std::string& agent) override {
    return to_status([&] {
      add_if_local(agent);
      agents_.peer(agent);
    });
  }

  Status disconnect(const std::string& agent) override {
    return to_status([&] { agents_.remove(agent); });
  }

  Status prepXfer(const Operation& /*operation*/, const List& local, const List& remote, const std::string& agent,
                  Request*& made, const Options* /*options*/) override {
    return to_status([&] {
      add_if_local(agent);
      Peer peer = agents_.peer(agent);
      made = new TransferRequest(*endpoint_, registry_,
                                 DescriptorGroups(registry_, local, remote, agent, agent == local_agent_),
                                 std::move(peer));
    });
  }

  Status postXfer(const Operation& operation, const List& /*local*/, const List& /*remote*/, const std::string& agent,
                  Request*& request, const Options* options) override {
    return to_status([&] {
      agents_.check(agent);
      std::optional<std::string> notification;
      if (options && options->has_notification) notification = options->notification;
      return static_cast<TransferRequest*>(request)->post(operation, std::move(notification));
    });
  }

  Status checkXfer(Request* request) override {
    auto& prepared = *static_cast<TransferRequest*>(request);
    // A caller that polls in a tight loop may be taking the core that the engine's threads need.
    const Instant now = Clock::now();
    if (now - std::exchange(prepared.last_checked, now) < 50us) sched_yield();
    return to_status([&] { return prepared.status(); });
  }

  // Cancelling never waits for the peer, so a request can always be released.
  Status releaseReqH(Request* request) override {
    const std::unique_ptr<TransferRequest> prepared(static_cast<TransferRequest*>(request));
    return to_status([&] {
      if (prepared) prepared->cancel();
    });
  }

  Status getNotifs(Notifications& found) override {
    return to_status([&] {
      agents_.sweep();
      for (Notification& notification : endpoint_->notifications())
        found.emplace_back(notification.peer.name(), std::move(notification.payload));
    });
  }

  Status genNotif(const std::string& agent, const std::string& message) override {
    return to_status([&] {
      add_if_local(agent);
      agents_.notify(*endpoint_, agent, message);
    });
  }

 private:
  // NIXL lets an agent name itself without having added itself.
  void add_if_local(const std::string& agent) {
    if (agent == local_agent_ && !agents_.has(agent)) agents_.add(agent, endpoint_->open(connection_ticket_));
  }

  std::shared_ptr<LocalRange> local_range(const Metadata* metadata) const {
    auto found = registry_.local_range(metadata);
    if (!found) throw std::invalid_argument("the memory has been deregistered");
    return found;
  }

  std::optional<Endpoint> endpoint_;
  std::string connection_ticket_;  ///< Covers no memory, and lets other agents reach this one.
  Registry registry_;
  RemoteAgents agents_;
};

// Every value is empty, which means unset. A caller that passes these defaults back leaves CROSSDOCK_* in force.
Parameters options() {
  Parameters all;
  for (const std::string& name : setting_names()) all[name];
  return all;
}

}  // namespace
}  // namespace crossdock::nixl

extern "C" CROSSDOCK_API crossdock::nixl::Plugin* nixl_plugin_init() {
  using namespace crossdock::nixl;
  // If the Python package has been imported, the log keeps going to Python's `logging`.
  if (const crossdock::LogSink earlier = crossdock::set_log_sink(print)) crossdock::set_log_sink(earlier);
  static Plugin plugin{1,
                       [](const Init* init) -> Engine* { return new Backend(*init); },
                       [](Engine* engine) { delete engine; },
                       [] { return "CROSSDOCK"; },
                       [] { return CROSSDOCK_VERSION; },
                       options,
                       [] { return std::vector{Segment::dram, Segment::vram}; }};
  return &plugin;
}

extern "C" CROSSDOCK_API void nixl_plugin_fini() {}
