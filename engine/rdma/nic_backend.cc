#include "engine/rdma/nic_backend.h"

#include <map>

#include "engine/os/text.h"
#include "engine/rdma/ring_stream.h"
#include "engine/stream/pipe_stream.h"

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

class RailBackend final : public Backend {
 public:
  RailBackend(std::string_view name, const BackendContext& context, std::vector<Port> ports, NicSet::Measure measure)
      : Backend(name),
        nics_(context, std::move(ports), std::move(measure)),
        threads_(context.settings.threads),
        connect_pool_(context.connect_pool) {}

  NicSet* nics() override { return &nics_; }
  bool needs_offer(const ImportRequest& request) const override {
    return request.remote.lent && request.remote.named();
  }

  // The keys of the pieces from `position` on, as far as they are registered.
  MemoryHandle offer(const Buffer& buffer, const ExportRequest& request) override {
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

  std::optional<Route> reach(ImportRequest& request, const MemoryHandle& offer) override {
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
    return Route{.by_rails = true, .address = origin, .mapping = std::move(request.partial)};
  }

  std::string_view stream_path() const override { return "packed"; }
  // A thread's copying is what bounds a stream, so more than one for each is of no use.
  unsigned bulk_streams() const override {
    return static_cast<unsigned>(std::min<std::uint64_t>(threads_, 2 * nics_.addresses().size()));
  }
  unsigned stream_attempts() const override { return static_cast<unsigned>(nics_.addresses().size()) + 1; }
  bool may_stall() const override { return true; }

  std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) override {
    const std::uint8_t index = pick_nic(peer.incarnation);
    Writer note;
    write_addresses(note.put(index), nics_.addresses());
    return dial_pipe(connect_pool_, peer, greeting, note.take(),
                     [this, suspect = std::pair(peer.incarnation, index)](auto) {
                       return make_pipe(suspect.second, [this, suspect] {
                         const std::scoped_lock lock(mutex_);
                         suspects_[suspect] = Clock::now();
                       });
                     });
  }

  std::unique_ptr<Stream> accept(const PeerInfo& /*peer*/, os::Fd socket,
                                 std::span<const os::Fd> /*descriptors*/) override {
    return accept_pipe(connect_pool_, std::move(socket), [this](std::string_view note) {
      Reader in(note);
      const auto index = in.get<std::uint8_t>();
      const std::vector<NicAddress> theirs = read_addresses(in);
      in.finish();
      const int mate = index < theirs.size() ? mate_of(theirs, index, nics_.addresses()) : -1;
      if (mate >= 0) return make_pipe(static_cast<std::size_t>(mate), [] {});
      throw Error(pairs_for(nics_.addresses(), theirs, {}).empty() ? Fault::no_route : Fault::failed,
                  "its NICs are on another kind of network");
    });
  }

 private:
  std::unique_ptr<Pipe> make_pipe(std::size_t index, const std::function<void()>& failed) {
    try {
      return make_ring_pipe(*nics_.port(index).nic, failed);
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

  NicSet nics_;
  std::uint64_t threads_;
  os::Executor& connect_pool_;
  std::mutex mutex_;
  std::map<std::pair<Incarnation, std::uint8_t>, Instant> suspects_;
  std::size_t turn_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_nic_backend(std::string_view name, const BackendContext& context, std::vector<Port> ports,
                                          NicSet::Measure measure) {
  return std::make_unique<RailBackend>(name, context, std::move(ports), std::move(measure));
}

}  // namespace crossdock
