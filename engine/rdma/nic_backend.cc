#include "engine/rdma/nic_backend.h"

#include "engine/os/text.h"
#include "engine/rdma/key_handle.h"
#include "engine/rdma/packed_backend.h"
#include "engine/rdma/rail_link.h"

namespace crossdock {
namespace {

class AcceptedQueuePairs final : public AcceptedRail {
 public:
  explicit AcceptedQueuePairs(std::unique_ptr<QueuePairs> queues) : queue_pairs_(std::move(queues)) {}

  std::string address() const override { return queue_pairs_->address(); }

 private:
  std::unique_ptr<QueuePairs> queue_pairs_;
};

class NicBackend final : public Backend, private MemorySharing, private LinkFactory {
 public:
  NicBackend(std::string_view name, const BackendContext& context, std::vector<Port> ports,
             NicSet::DistanceFunction distances_to)
      : Backend(name), nics_(context, std::move(ports), std::move(distances_to)), packed_(name, context, nics_) {}

  MemorySharing* sharing() override { return this; }
  Messaging* messaging() override { return &packed_; }
  void add_stats(Stats& stats) const override { nics_.add_stats(stats); }
  NicSet& nics() { return nics_; }

 private:
  bool shares_keys() const override { return true; }

  bool can_import(const ImportRequest& request) const override { return request.remote.lent && request.remote.named(); }

  // Each call registers at most one more piece. If the NICs can't reach a GPU buffer, the handle gives the reason
  // instead of keys, and the holder sends messages.
  MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) override {
    try {
      if (!nics_.ensure_registered(buffer, NicSet::Use::remote, KeyRequest::decode(request.position).also))
        return {KeyHandle::encode_pending()};
    } catch (const Error& error) {
      if (!buffer.place.on_gpu()) throw Error(error.fault(), fmt::format("the peer: {}", error.what()));
      return {KeyHandle::encode_staged(error.what())};
    }
    return {KeyHandle::encode(nics_.remote_keys(buffer), buffer.origin(), nics_.addresses())};
  }

  std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& handle) override {
    Reader in(handle.bytes);
    const auto [keys, why_staged] = KeyHandle::read(in);
    if (why_staged) return Route{.fallback_reason = fmt::format("the peer stages its GPU memory: {}", *why_staged)};
    if (!keys) {
      request.position = KeyRequest::decode(request.position).repeated().encode();
      return {};
    }
    if (pairs_for(nics_.addresses(), keys->addresses, {}).empty()) {
      throw Error(Fault::no_route, "its NICs are on another kind of network than these");
    }
    keys->importer = &nics_;
    return Route{.factory = this, .address = keys->origin, .memory = keys};
  }

  std::unique_ptr<PeerLink> make_link(LinkHost& host) override {
    return std::make_unique<RailLink>(host, name(), nics_);
  }

  std::unique_ptr<AcceptedRail> accept_rail(const RailCall& call) override {
    if (call.pair.theirs >= nics_.addresses().size() || call.queues == 0 || call.queues > kMaxQueuePairs) {
      throw Malformed("no such rail");
    }
    std::unique_ptr<QueuePairs> queues;
    try {
      queues = nics_.port(call.pair.theirs).nic->create_queue_pairs({.count = call.queues, .depth = 1, .served = true});
    } catch (const Error& error) {
      throw Error(Fault::no_route, error.what());  // Unlike a failure to connect, this one won't go away.
    }
    queues->connect(call.address);
    return std::make_unique<AcceptedQueuePairs>(std::move(queues));
  }

  NicSet nics_;
  PackedBackend packed_;
};

}  // namespace

std::unique_ptr<Backend> make_nic_backend(std::string_view name, const BackendContext& context, std::vector<Port> ports,
                                          NicSet::DistanceFunction distances_to) {
  return std::make_unique<NicBackend>(name, context, std::move(ports), std::move(distances_to));
}

NicSet* nics_of(Backend& backend) {
  auto* const of_nics = dynamic_cast<NicBackend*>(&backend);
  return of_nics ? &of_nics->nics() : nullptr;
}

}  // namespace crossdock
