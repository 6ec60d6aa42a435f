#include "engine/rdma/packed_backend.h"

#include "engine/rdma/ring_stream.h"
#include "engine/stream/fabric_setup.h"

namespace crossdock {
namespace {

// New streams to a peer avoid a NIC for this long after a stream to that peer has failed on it.
constexpr Duration kAvoidFailedNicFor = 30s;

}  // namespace

// The speed of a stream is bounded by one thread's copying, so more streams than threads would gain nothing.
PackedBackend::PackedBackend(std::string_view name, const BackendContext& context, const NicSet& nics)
    : StreamBackend(name, {.path = "packed",
                           .bulk_streams = static_cast<unsigned>(
                               std::min<std::uint64_t>(context.settings.threads, 2 * nics.addresses().size())),
                           .attempts = static_cast<unsigned>(nics.addresses().size()) + 1,
                           .may_stall = true,
                           .may_compress = true}),
      nics_(nics),
      connect_pool_(context.connect_pool) {}

// The dialler tells the other end which NIC it has picked, and lists all of its NICs. The other end picks the match.
std::unique_ptr<Stream> PackedBackend::dial(const PeerInfo& peer, const Greeting& greeting) {
  const std::uint8_t nic = pick_nic(peer.incarnation);
  const bool for_calls = greeting.kind() == ConnectionKind::calls;
  Writer parameters;
  write_nic_addresses(parameters.flag(for_calls).put(nic), nics_.addresses());
  const auto on_failure = [this, key = std::pair(peer.incarnation, nic)] {
    const std::scoped_lock lock(mutex_);
    recent_failures_[key] = Clock::now();
  };
  return dial_fabric(connect_pool_, greeting, parameters.take(), [this, nic, for_calls, on_failure](std::string_view) {
    return make_stream(nic, for_calls, on_failure);
  });
}

std::unique_ptr<Stream> PackedBackend::accept(const PeerInfo& /*peer*/, FramedStream socket,
                                              std::span<const os::Fd> /*descriptors*/) {
  return accept_fabric(connect_pool_, std::move(socket), [this](std::string_view parameters) {
    Reader in(parameters);
    const bool for_calls = in.flag();
    const auto their_nic = in.get<std::uint8_t>();
    const std::vector<NicAddress> theirs = read_nic_addresses(in);
    in.finish();
    const int nic = their_nic < theirs.size() ? matching_nic(theirs, their_nic, nics_.addresses()) : -1;
    if (nic >= 0) return make_stream(static_cast<std::size_t>(nic), for_calls, [] {});
    // If some other pair of NICs matches, the dialler's next attempt may succeed.
    throw Error(pairs_for(nics_.addresses(), theirs, {}).empty() ? Fault::no_route : Fault::failed,
                "its NICs are on another kind of network");
  });
}

std::unique_ptr<FabricStream> PackedBackend::make_stream(std::size_t nic, bool for_calls,
                                                         const std::function<void()>& on_failure) const {
  try {
    return make_ring_stream(*nics_.port(nic).nic, for_calls ? kCallRingBytes : kDataRingBytes, on_failure);
  } catch (const Error& error) {
    on_failure();
    throw Error(nics_.addresses().size() == 1 ? Fault::no_route : Fault::failed, error.what());
  }
}

// Picks each NIC in turn, but skips those that have recently failed with this peer. If all have, it picks the one that
// failed longest ago.
std::uint8_t PackedBackend::pick_nic(Incarnation peer) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(recent_failures_,
                [now = Clock::now()](const auto& failure) { return now - failure.second > kAvoidFailedNicFor; });
  std::pair<Instant, std::uint8_t> oldest(kNever, 0);
  ++rotation_;
  for (std::size_t step = 0; step < nics_.addresses().size(); ++step) {
    const auto nic = static_cast<std::uint8_t>((rotation_ + step) % nics_.addresses().size());
    if (!nics_.addresses()[nic].active) continue;
    const auto failure = recent_failures_.find({peer, nic});
    if (failure == recent_failures_.end()) return nic;
    oldest = std::min(oldest, {failure->second, nic});
  }
  return oldest.second;
}

}  // namespace crossdock
