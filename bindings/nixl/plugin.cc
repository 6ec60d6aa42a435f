// libplugin_CROSSDOCK.so: one endpoint for each NIXL agent. NIXL may call it from several threads, with no lock.

#include <stdexcept>

#include "bindings/nixl/affinity.h"
#include "bindings/nixl/contacts.h"
#include "bindings/nixl/prepared.h"
#include "bindings/nixl/status.h"
#include "crossdock/info.h"
#include "crossdock/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::nixl {
namespace {

// The core drops a deregistration's status, and its caller then frees the memory. So it can't give up on a frozen peer.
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

class Agent final : public Engine {
 public:
  explicit Agent(const Init& init) : Engine(init) {
    failed_to_start_ = Status::success != guarded([&] {
                         const Unpinned unpinned;
                         endpoint_.emplace(EndpointOptions{.name = init.local_agent,
                                                           .settings = {parameters_.begin(), parameters_.end()}});
                         introduction_ = endpoint_->export_named({});
                       });
  }

  // The endpoint goes first: it cancels transfers whose handles are held, where it would wait for the others.
  ~Agent() override {
    endpoint_.reset();
    guarded([this] { contacts_.close(); });
  }

  Status registerMem(const Blob& blob, const Segment& segment, Metadata*& made) override {
    if (segment != Segment::dram && segment != Segment::vram) return Status::not_supported;
    return guarded([&] { made = registry_.add(*endpoint_, range_of(blob, segment)); });
  }

  Status deregisterMem(Metadata* metadata) override {
    return guarded([&] { std::ranges::for_each(registry_.remove(metadata), close_when_fenced); });
  }

  Status getPublicData(const Metadata* metadata, std::string& bytes) override {
    return guarded([&] { bytes = registered(metadata)->ticket; });
  }

  Status loadRemoteMD(const Blob& blob, const Segment& segment, const std::string& agent, Metadata*& made) override {
    return guarded([&] { made = registry_.load(agent, range_of(blob, segment), endpoint_->open(blob.metadata)); });
  }

  Status loadLocalMD(Metadata* metadata, Metadata*& made) override {
    return guarded([&] {
      const auto ours = registered(metadata);
      made = registry_.load(local_agent_, ours->range, endpoint_->open(ours->ticket));
    });
  }

  Status unloadMD(Metadata* metadata) override {
    return guarded([&] { registry_.unload(metadata); });
  }

  Status getConnInfo(std::string& bytes) override {
    return guarded([&] { bytes = introduction_; });
  }

  Status loadRemoteConnInfo(const std::string& agent, const std::string& bytes) override {
    return guarded([&] { contacts_.add(agent, endpoint_->open(bytes)); });
  }

  Status connect(const std::string& agent) override {
    return guarded([&] {
      meet_itself(agent);
      contacts_.peer(agent);
    });
  }

  Status disconnect(const std::string& agent) override {
    return guarded([&] { contacts_.remove(agent); });
  }

  Status prepXfer(const Operation& /*operation*/, const List& local, const List& remote, const std::string& agent,
                  Request*& made, const Options* /*options*/) override {
    return guarded([&] {
      meet_itself(agent);
      Peer peer = contacts_.peer(agent);
      made = new Prepared(*endpoint_, registry_, Plan(registry_, local, remote, agent, agent == local_agent_),
                          std::move(peer));
    });
  }

  Status postXfer(const Operation& operation, const List& /*local*/, const List& /*remote*/, const std::string& agent,
                  Request*& request, const Options* options) override {
    return guarded([&] {
      contacts_.check(agent);
      std::optional<std::string> notification;
      if (options && options->has_notification) notification = options->notification;
      return static_cast<Prepared*>(request)->post(operation, std::move(notification));
    });
  }

  Status checkXfer(Request* request) override {
    auto& prepared = *static_cast<Prepared*>(request);
    // A caller that does nothing but poll may be keeping a core from the threads that it waits for.
    const Instant now = Clock::now();
    if (now - std::exchange(prepared.last_checked, now) < 50us) sched_yield();
    return guarded([&] { return prepared.status(); });
  }

  // It never waits for the peer, so it need never be refused.
  Status releaseReqH(Request* request) override {
    const std::unique_ptr<Prepared> prepared(static_cast<Prepared*>(request));
    return guarded([&] {
      if (prepared) prepared->cancel();
    });
  }

  Status getNotifs(Notifications& found) override {
    return guarded([&] {
      contacts_.sweep();
      for (Notification& note : endpoint_->notifications())
        found.emplace_back(note.peer.name(), std::move(note.payload));
    });
  }

  Status genNotif(const std::string& agent, const std::string& message) override {
    return guarded([&] {
      meet_itself(agent);
      contacts_.notify(*endpoint_, agent, message);
    });
  }

 private:
  void meet_itself(const std::string& agent) {
    if (agent == local_agent_ && !contacts_.has(agent)) contacts_.add(agent, endpoint_->open(introduction_));
  }

  std::shared_ptr<Registered> registered(const Metadata* metadata) const {
    auto found = registry_.registered(metadata);
    if (!found) throw std::invalid_argument("the memory has been deregistered");
    return found;
  }

  std::optional<Endpoint> endpoint_;
  std::string introduction_;  ///< A ticket for notifications.
  Registry registry_;
  Contacts contacts_;
};

// Empty is unset, so that a caller who passes these back leaves the environment in force.
Parameters options() {
  Parameters all;
  for (const std::string& name : setting_names()) all[name];
  return all;
}

}  // namespace
}  // namespace crossdock::nixl

extern "C" CROSSDOCK_API crossdock::nixl::Plugin* nixl_plugin_init() {
  using namespace crossdock::nixl;
  // Python's logging has it, if the package has been imported.
  if (const crossdock::LogSink earlier = crossdock::set_log_sink(print)) crossdock::set_log_sink(earlier);
  static Plugin plugin{1,
                       [](const Init* init) -> Engine* { return new Agent(*init); },
                       [](Engine* engine) { delete engine; },
                       [] { return "CROSSDOCK"; },
                       [] { return CROSSDOCK_VERSION; },
                       options,
                       [] { return std::vector{Segment::dram, Segment::vram}; }};
  return &plugin;
}

extern "C" CROSSDOCK_API void nixl_plugin_fini() {}
