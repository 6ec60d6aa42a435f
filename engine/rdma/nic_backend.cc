#include "engine/rdma/nic_backend.h"

#include <map>
#include <mutex>

#include "engine/os/text.h"
#include "engine/rdma/rail_link.h"
#include "engine/rdma/ring_stream.h"
#include "engine/stream/fabric_setup.h"

namespace crossdock {
namespace {

constexpr std::size_t kMaxReasonBytes = 4096;
constexpr std::size_t kMaxKeysInOffer = 1 << 20;
constexpr Duration kSuspicion = 30s;
constexpr const char* kStartedAgain = "its registration has had to start again";

void write_addresses(Writer& out, const std::vector<NicAddress>& addresses) {
  out.count(addresses.size());
  for (const NicAddress& address : addresses) address.write(out);
}

std::vector<NicAddress> read_addresses(Reader& in) {
  std::vector<NicAddress> addresses(in.count(kMaxNics));
  if (addresses.empty()) throw Malformed("it lists no NIC");
  for (NicAddress& address : addresses) address = NicAddress::read(in);
  return addresses;
}

/// Carries messages through rings in registered memory, for what can't go one-sidedly.
class PackedBackend final : public StreamBackend {
 public:
  // A thread's copying is what bounds a stream, so more than one stream for each thread is of no use.
  PackedBackend(std::string_view name, const BackendContext& context, const NicSet& nics)
      : StreamBackend(name, {.path = "packed",
                             .bulk_streams = static_cast<unsigned>(
                                 std::min<std::uint64_t>(context.settings.threads, 2 * nics.addresses().size())),
                             .attempts = static_cast<unsigned>(nics.addresses().size()) + 1,
                             .may_stall = true}),
        nics_(nics),
        connect_pool_(context.connect_pool) {}

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    const std::uint8_t index = pick_nic(peer.incarnation);
    Writer note;
    write_addresses(note.put(index), nics_.addresses());
    return dial_fabric(connect_pool_, peer, greeting, note.take(),
                       [this, suspect = std::pair(peer.incarnation, index)](auto) {
                         return make_stream(suspect.second, [this, suspect] {
                           const std::scoped_lock lock(mutex_);
                           suspects_[suspect] = Clock::now();
                         });
                       });
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return accept_fabric(connect_pool_, std::move(socket), [this](std::string_view note) {
      Reader in(note);
      const auto index = in.get<std::uint8_t>();
      const std::vector<NicAddress> theirs = read_addresses(in);
      in.finish();
      const int mate = index < theirs.size() ? mate_of(theirs, index, nics_.addresses()) : -1;
      if (mate >= 0) return make_stream(static_cast<std::size_t>(mate), [] {});
      throw Error(pairs_for(nics_.addresses(), theirs, {}).empty() ? Fault::no_route : Fault::failed,
                  "its NICs are on another kind of network");
    });
  }

 private:
  std::unique_ptr<FabricStream> make_stream(std::size_t index, const std::function<void()>& failed) {
    try {
      return make_ring_stream(*nics_.port(index).nic, failed);
    } catch (const Error& error) {
      failed();
      throw Error(nics_.addresses().size() == 1 ? Fault::no_route : Fault::failed, error.what());
    }
  }

  // Each in turn, but for those that have failed with this peer; or else the one that failed longest ago.
  std::uint8_t pick_nic(Incarnation peer) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(suspects_, [now = Clock::now()](const auto& suspect) { return now - suspect.second > kSuspicion; });
    std::pair<Instant, std::uint8_t> best(kNever, 0);
    ++turn_;
    for (std::size_t step = 0; step < nics_.addresses().size(); ++step) {
      const auto index = static_cast<std::uint8_t>((turn_ + step) % nics_.addresses().size());
      const auto suspect = suspects_.find({peer, index});
      if (suspect == suspects_.end()) return index;
      best = std::min(best, {suspect->second, index});
    }
    return best.second;
  }

  const NicSet& nics_;
  os::Executor& connect_pool_;
  std::mutex mutex_;
  std::map<std::pair<Incarnation, std::uint8_t>, Instant> suspects_;
  std::size_t turn_ = 0;
};

class AcceptedQueuePairs final : public AcceptedRail {
 public:
  explicit AcceptedQueuePairs(std::unique_ptr<QueuePairs> queues) : queues_(std::move(queues)) {}

  std::string address() const override { return queues_->card(); }

 private:
  std::unique_ptr<QueuePairs> queues_;
};

class NicBackend final : public Backend, private MemorySharing, private LinkFactory {
 public:
  NicBackend(std::string_view name, const BackendContext& context, std::vector<Port> ports, NicSet::Measure measure)
      : Backend(name), nics_(context, std::move(ports), std::move(measure)), packed_(name, context, nics_) {}

  MemorySharing* sharing() override { return this; }
  Messaging* messaging() override { return &packed_; }
  void add_stats(Stats& stats) const override { nics_.count(stats); }

 private:
  bool shares_keys() const override { return true; }

  bool can_import(const ImportRequest& request) const override { return request.remote.lent && request.remote.named(); }

  // The keys of the pieces from `position` on, as far as they are registered.
  MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) override {
    const std::uint64_t position = request.position;
    Writer out;
    try {
      const Keys& keys = nics_.ensure_registered(buffer, NicSet::Use::by_peers, position);
      if (position >= keys.pieces_known()) throw Error(Fault::failed, kStartedAgain);
      write_addresses(out.flag(true), nics_.addresses());
      out.put(buffer.origin())
          .put(keys.base)
          .put(keys.size)
          .put(static_cast<std::uint8_t>(keys.piece_bits))
          .put(keys.distances)
          .put(keys.generation);
      const auto rest = std::span(keys.keys).subspan(position * keys.nics);
      out.count(rest.size() / keys.nics);
      for (const std::uint32_t key : rest) out.put(key);
    } catch (const Error& error) {
      if (!buffer.place.on_gpu()) throw Error(error.fault(), fmt::format("the peer: {}", error.what()));
      out.flag(false).text(error.what());
    }
    return {out.take()};
  }

  std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& offer) override {
    Reader in(offer.bytes);
    if (!in.flag()) {
      const std::string reason = printable(in.text(kMaxReasonBytes));
      in.finish();
      return Route{.detour = fmt::format("the peer stages its GPU memory: {}", reason)};
    }
    RemoteKeys keys;
    keys.addresses = read_addresses(in);
    keys.nics = keys.addresses.size();
    const auto origin = in.get<std::uint64_t>();
    keys.base = in.get<std::uint64_t>();
    keys.size = in.get<std::uint64_t>();
    keys.piece_bits = in.get<std::uint8_t>();
    keys.distances = in.get<Distances>();
    keys.generation = in.get<std::uint64_t>();
    if (keys.piece_bits > 40 || keys.piece_bytes() < kLeastPiece || keys.size == 0)
      throw Malformed("its pieces are of no use");
    if (pairs_for(nics_.addresses(), keys.addresses, {}).empty()) {
      throw Error(Fault::no_route, "its NICs are on another kind of network than these");
    }

    if (auto* earlier = static_cast<RemoteKeys*>(request.partial.get())) {
      if (earlier->generation != keys.generation) throw Error(Fault::failed, kStartedAgain);
      keys.keys = std::move(earlier->keys);
    }
    const std::size_t pieces = in.count(kMaxKeysInOffer / keys.nics);
    if (pieces == 0 || keys.keys.size() > kMaxKeysInOffer) throw Malformed("its keys don't fit its buffer");
    for (std::size_t left = pieces * keys.nics; left > 0; --left) keys.keys.push_back(in.get<std::uint32_t>());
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
      queues = nics_.port(call.pair.theirs).nic->open({.count = call.queues, .depth = 1});
    } catch (const Error& error) {
      throw Error(Fault::no_route, error.what());  // Unlike a failure to connect, waiting will not mend this.
    }
    queues->join(call.address);
    return std::make_unique<AcceptedQueuePairs>(std::move(queues));
  }

  NicSet nics_;
  PackedBackend packed_;
};

}  // namespace

std::unique_ptr<Backend> make_nic_backend(std::string_view name, const BackendContext& context, std::vector<Port> ports,
                                          NicSet::Measure measure) {
  return std::make_unique<NicBackend>(name, context, std::move(ports), std::move(measure));
}

}  // namespace crossdock
