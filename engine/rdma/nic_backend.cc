#include "engine/rdma/nic_backend.h"

#include "engine/os/text.h"
#include "engine/rdma/packed_backend.h"
#include "engine/rdma/rail_link.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxReasonBytes = 4096;
constexpr std::size_t kMaxKeysInHandle = 1 << 20;
constexpr const char* kRegistrationRestarted = "its registration has had to start again";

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

  // The handle has the keys of the pieces from `position` on, as far as they are registered. Each call registers at
  // most one more piece. If the NICs can't reach a GPU buffer, the handle gives the reason instead, and the holder
  // sends messages.
  MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) override {
    const std::uint64_t position = request.position;
    Writer out;
    try {
      const Keys& keys = nics_.ensure_registered(buffer, NicSet::Use::remote, position);
      if (position >= keys.pieces_known()) throw Error(Fault::failed, kRegistrationRestarted);
      write_nic_addresses(out.flag(true), nics_.addresses());
      out.put(buffer.origin())
          .put(keys.base)
          .put(keys.size)
          .put(static_cast<std::uint8_t>(keys.piece_bits))
          .put(keys.distances)
          .put(keys.generation);
      const auto rest = std::span(keys.keys).subspan(position * keys.nics);
      out.count(rest.size() / keys.nics);
      for (const MemoryKey key : rest) out.put(key);
    } catch (const Error& error) {
      if (!buffer.place.on_gpu()) throw Error(error.fault(), fmt::format("the peer: {}", error.what()));
      out.flag(false).text(error.what());
    }
    return {out.take()};
  }

  std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& handle) override {
    Reader in(handle.bytes);
    if (!in.flag()) {
      const std::string reason = printable(in.text(kMaxReasonBytes));
      in.finish();
      return Route{.detour = fmt::format("the peer stages its GPU memory: {}", reason)};
    }
    RemoteKeys keys;
    keys.addresses = read_nic_addresses(in);
    keys.nics = keys.addresses.size();
    const auto origin = in.get<std::uint64_t>();
    keys.base = in.get<std::uint64_t>();
    keys.size = in.get<std::uint64_t>();
    keys.piece_bits = in.get<std::uint8_t>();
    keys.distances = in.get<Distances>();
    keys.generation = in.get<std::uint64_t>();
    if (keys.piece_bits > 40 || keys.piece_bytes() < kMinPieceBytes || keys.size == 0)
      throw Malformed("its pieces are of no use");
    if (pairs_for(nics_.addresses(), keys.addresses, {}).empty()) {
      throw Error(Fault::no_route, "its NICs are on another kind of network than these");
    }

    if (auto* earlier = static_cast<RemoteKeys*>(request.partial.get())) {
      if (earlier->generation != keys.generation) throw Error(Fault::failed, kRegistrationRestarted);
      keys.keys = std::move(earlier->keys);
    }
    const std::size_t pieces = in.count(kMaxKeysInHandle / keys.nics);
    if (pieces == 0 || keys.keys.size() > kMaxKeysInHandle) throw Malformed("its keys don't fit its buffer");
    for (std::size_t left = pieces * keys.nics; left > 0; --left) keys.keys.push_back(in.get<MemoryKey>());
    in.finish();
    request.position = keys.pieces_known();
    const bool complete = keys.complete();
    request.partial = std::make_shared<RemoteKeys>(std::move(keys));
    if (!complete) return {};
    return Route{.factory = this, .address = origin, .memory = std::move(request.partial)};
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
