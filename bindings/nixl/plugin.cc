// libplugin_CROSSDOCK.so: one endpoint for each NIXL agent. NIXL may call it from several threads, with no lock.

#include <cstdio>
#include <deque>
#include <stdexcept>

#include "bindings/nixl/affinity.h"
#include "bindings/nixl/spans.h"
#include "crossdock/info.h"
#include "crossdock/log.h"
#include "engine/os/system.h"
#include "engine/os/text.h"

namespace crossdock::nixl {
namespace {

// NIXL has no logger that a plugin can reach without its headers, and its own goes to the same place.
void print(LogLevel level, const std::string& message) {
  if (level >= LogLevel::warning) std::fprintf(stderr, "crossdock: %s\n", message.c_str());
}

Status status_of(const Error& error) {
  print(LogLevel::error, error.what());
  // A peer that refuses its own metadata has restarted, or deregistered the memory. Adding it again is the cure for
  // both.
  const bool stale = error.fault() == Fault::peer_lost || error.fault() == Fault::access_denied;
  return stale ? Status::remote_disconnect : Status::backend;
}

/// No exception may reach NIXL.
template <class Function>
Status guarded(const Function& function) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(function())>) {
      function();
      return Status::success;
    } else {
      return function();
    }
  } catch (const Error& error) {
    return status_of(error);
  } catch (const std::invalid_argument& error) {
    print(LogLevel::error, error.what());
    return Status::invalid_parameter;
  } catch (const std::exception& error) {
    print(LogLevel::error, error.what());
    return Status::backend;
  }
}

struct Prepared final : Request {
  Prepared(std::pair<Span, RemoteSpan> sides, Peer its_peer)
      : local(std::move(sides.first)), remote(std::move(sides.second)), peer(std::move(its_peer)) {}

  Status status() {
    if (outcome == Status::in_progress && transfer->done())
      outcome = transfer->error() ? status_of(*transfer->error()) : Status::success;
    return outcome;
  }

  Span local;
  RemoteSpan remote;
  Peer peer;
  std::optional<Transfer> transfer;
  Status outcome = Status::not_posted;
  Instant last_checked;
};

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

  ~Agent() override {
    guarded([this] { report_lost_notifications(); });
  }

  Status registerMem(const Blob& blob, const Segment& segment, Metadata*& made) override {
    return guarded([&] {
      if (segment != Segment::dram && segment != Segment::vram) return Status::not_supported;
      const Place place = segment == Segment::vram ? Place{MemoryKind::cuda, static_cast<int>(blob.device)} : Place{};
      const Region region = endpoint_->register_memory({os::pointer(blob.address), blob.length, place});
      made = new Registered(region, blob.address, endpoint_->export_span(region));
      return Status::success;
    });
  }

  // The core drops this call's status, and its caller then frees the memory. So it can't give up on a frozen peer.
  Status deregisterMem(Metadata* metadata) override {
    const std::unique_ptr<Registered> registered(static_cast<Registered*>(metadata));
    return guarded([&] {
      for (;;) {
        try {
          return registered->region.close();
        } catch (const Error& error) {
          if (error.fault() != Fault::timeout) throw;
          print(LogLevel::warning, cat("deregistering waits until the peer resumes or dies: ", error.what()));
        }
      }
    });
  }

  Status getPublicData(const Metadata* metadata, std::string& bytes) override {
    return guarded([&] { bytes = static_cast<const Registered*>(metadata)->ticket; });
  }

  Status loadRemoteMD(const Blob& blob, const Segment& /*segment*/, const std::string& /*agent*/,
                      Metadata*& made) override {
    return guarded([&] { made = new Opened(endpoint_->open(blob.metadata), blob.address); });
  }

  Status loadLocalMD(Metadata* registered, Metadata*& made) override {
    const auto* ours = static_cast<const Registered*>(registered);
    return guarded([&] { made = new Opened(endpoint_->open(ours->ticket), ours->base); });
  }

  Status unloadMD(Metadata* metadata) override {
    return guarded([&] { delete metadata; });
  }

  Status getConnInfo(std::string& bytes) override {
    return guarded([&] { bytes = introduction_; });
  }

  Status loadRemoteConnInfo(const std::string& agent, const std::string& bytes) override {
    return guarded([&] {
      const Remote introduced = endpoint_->open(bytes);
      const std::scoped_lock lock(mutex_);
      agents_.insert_or_assign(agent, introduced);
    });
  }

  Status connect(const std::string& agent) override {
    return guarded([&] { peer_named(agent); });
  }

  Status disconnect(const std::string& agent) override {
    return guarded([&] {
      const std::scoped_lock lock(mutex_);
      agents_.erase(agent);
    });
  }

  Status prepXfer(const Operation& /*operation*/, const List& local, const List& remote, const std::string& agent,
                  Request*& made, const Options* /*options*/) override {
    return guarded([&] { made = new Prepared(spans_of(local, remote), peer_named(agent)); });
  }

  Status postXfer(const Operation& operation, const List& /*local*/, const List& /*remote*/,
                  const std::string& /*agent*/, Request*& request, const Options* options) override {
    auto& prepared = *static_cast<Prepared*>(request);
    return guarded([&] {
      if (prepared.status() == Status::in_progress) return Status::repost_active;
      prepared.outcome = Status::backend;  // unless it is posted
      TransferOptions news;
      if (options && options->has_notification) news.notify = options->notification;
      if (prepared.local.nbytes() > 0) {
        prepared.transfer = operation == Operation::write
                                ? endpoint_->write(prepared.local, prepared.remote, std::move(news))
                                : endpoint_->read(prepared.remote, prepared.local, std::move(news));
      } else if (news.notify) {
        prepared.transfer = endpoint_->notify(prepared.peer, std::move(*news.notify));
      } else {
        return prepared.outcome = Status::success;
      }
      prepared.outcome = Status::in_progress;
      return prepared.status();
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
      if (prepared && prepared->transfer) prepared->transfer->cancel();
    });
  }

  Status getNotifs(Notifications& found) override {
    return guarded([&] {
      report_lost_notifications();
      for (Notification& note : endpoint_->notifications())
        found.emplace_back(note.peer.name(), std::move(note.payload));
    });
  }

  Status genNotif(const std::string& agent, const std::string& message) override {
    return guarded([&] {
      report_lost_notifications();
      Transfer sent = endpoint_->notify(peer_named(agent), message);
      const std::scoped_lock lock(mutex_);
      notifications_.push_back(std::move(sent));
    });
  }

 private:
  Peer peer_named(const std::string& agent) {
    const std::scoped_lock lock(mutex_);
    if (agent == local_agent_ && !agents_.contains(agent)) agents_.emplace(agent, endpoint_->open(introduction_));
    const auto found = agents_.find(agent);
    if (found == agents_.end()) throw std::invalid_argument(cat("the agent ", printable(agent), " has not been added"));
    return peer_of(found->second);
  }

  // NIXL gives a notification no handle to fail.
  void report_lost_notifications() {
    const std::scoped_lock lock(mutex_);
    for (; !notifications_.empty() && notifications_.front().done(); notifications_.pop_front()) {
      if (const Error* error = notifications_.front().error()) print(LogLevel::error, error->what());
    }
  }

  std::optional<Endpoint> endpoint_;
  std::string introduction_;  ///< A ticket for notifications.
  std::mutex mutex_;
  std::unordered_map<std::string, Remote> agents_;
  std::deque<Transfer> notifications_;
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
