#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/memory/buffer.h"
#include "engine/os/executor.h"
#include "engine/os/settings.h"
#include "engine/os/socket.h"
#include "engine/transport/link.h"
#include "engine/transport/stream.h"

namespace crossdock {

/// What a handshake has proved of a peer, and where it is.
struct PeerInfo {
  Incarnation incarnation{};
  /// Reached by a local socket: descriptors can be passed, and it has a control page.
  bool local = false;
  bool same_process = false;
  bool same_kernel = false;
  pid_t pid = 0;        ///< 0 unless it is local and visible.
  os::Address address;  ///< Its TCP listener.
  os::Address local_address;
  std::vector<std::string> transports;
};

/// What an owner tells a holder of a buffer.
struct RemoteBuffer {
  BufferId id{};
  MemoryKind kind = MemoryKind::host;
  std::uint16_t device = 0;  ///< As the owner numbers its GPUs.
  std::uint64_t size = 0;
  GpuSharing sharing = GpuSharing::none;
  bool mappable = false;
  /// The holder may touch it directly.
  bool lent = false;
  /// False if the holder is given only a read-only way to it.
  bool writable = true;
  /// Turns an offset of the grant's layout into one of the owner's salted addresses.
  std::uint64_t salted_origin = 0;

  bool named() const { return id >= BufferId::first_named; }
};

/// What a holder needs to map a buffer, in a form that only its backend reads.
struct MemoryHandle {
  std::string bytes;
  std::vector<os::Fd> descriptors;
};

/// What a holder asks an owner's backend to describe.
struct ExportRequest {
  const PeerInfo& peer;
  std::uint64_t position = 0;
  bool writable = true;
};

/// One backend's attempt to join a kind of local memory to one buffer of a peer.
struct ImportRequest {
  PeerInfo peer;
  Place local;
  RemoteBuffer remote;
  /// For a buffer that takes several offers: where the next starts, and what has been made of those before.
  std::uint64_t position = 0;
  std::shared_ptr<void> partial;
};

struct Route {
  /// A direct link that the backend owns; or null, for one that the core keeps for the peer.
  Link* link = nullptr;
  /// That one goes over the backend's NICs, with `mapping` for its keys; or else it sends messages over its streams.
  bool by_rails = false;
  /// What the link adds to an offset in the buffer, valid while `mapping` lives.
  std::uint64_t address = 0;
  std::shared_ptr<void> mapping;
  /// Why a faster path of the backend's was not taken. The user is told.
  std::string detour;
  /// Whether an atomic through `address` is atomic with the owner's own.
  bool native_atomics = true;
};

struct BackendContext {
  Incarnation incarnation;
  const Settings& settings;
  os::Executor& workers;        ///< For moving data.
  os::Executor& blocking_pool;  ///< For what may block.
  os::Executor& connect_pool;   ///< For making and ending connections, which may block for longer.
};

class NicSet;

/// Given how many descriptors go with it, the bytes that a socket to a peer's listener must carry first.
using Greeting = std::function<std::string(std::size_t)>;

/// One transport. Thread-safe. The core validates, slices, retries, times out and stages; a backend only says what it
/// can reach, and moves bytes.
class Backend {
 public:
  explicit Backend(std::string_view name) : name_(name) {}
  virtual ~Backend() = default;

  std::string_view name() const { return name_; }

  /// Why it can carry nothing to this peer; empty if it may. These four are quick.
  virtual std::string peer_obstacle(const PeerInfo& /*peer*/) const { return {}; }
  /// Why it can't join these two memories; empty if it is worth a try.
  virtual std::string memory_obstacle(const ImportRequest& /*request*/) const { return {}; }
  virtual bool takes_any_memory() const { return true; }
  /// Whether a holder that isn't local may map the buffer, and must then be asked to drain at each revoke.
  virtual bool lends_afar(const Buffer& /*buffer*/, const PeerInfo& /*peer*/) const { return false; }

  /// For a backend that reads and writes through NICs. An endpoint has at most one.
  virtual NicSet* nics() { return nullptr; }

  /// Without an offer, the route is messages.
  virtual bool needs_offer(const ImportRequest& /*request*/) const { return false; }
  /// On the owner. May block, and throws if the buffer can't be shared.
  virtual MemoryHandle offer(const Buffer& buffer, const ExportRequest& request);
  /// On the holder: proves reach by trying. May block. Throws the reason if it fails, and returns nothing if it
  /// needs the offer at the new `position`.
  virtual std::optional<Route> reach(ImportRequest& request, const MemoryHandle& offer);

  /// For backends that carry messages: their name for that path, and how many streams bulk data gets.
  virtual std::string_view stream_path() const { return {}; }
  virtual unsigned bulk_streams() const { return 1; }
  /// How many streams in a row may fail, to a peer that answers calls, before the next transport takes over.
  virtual unsigned stream_attempts() const { return 8; }
  /// Whether a stream can hang while the control connection works. A silent one then counts as failed.
  virtual bool may_stall() const { return false; }
  /// Connects to one of the peer's listeners. If the backend can't work for now, it or its stream throws `no_route`.
  virtual std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting);
  /// The other end, once the core has read the greeting. Called under the endpoint's lock.
  virtual std::unique_ptr<Stream> accept(const PeerInfo& peer, os::Fd socket, std::span<const os::Fd> descriptors);

  /// Ends its own threads, and may block. The endpoint's threads have stopped.
  virtual void stop() {}
  /// Drops the sub_transfers that its links still hold. The endpoint's transfers have ended, and its threads have
  /// stopped.
  virtual void clear() {}

 private:
  std::string_view name_;
};

struct BackendType {
  std::string_view name;
  std::string_view summary;
  /// Whether it uses local sockets and control pages.
  bool local;
  /// Why this machine can't use it; empty if it can. Only a thorough check may start a driver or load a large library.
  std::string (*obstacle)(const Settings&, bool thorough);
  std::unique_ptr<Backend> (*make)(const BackendContext&);
  /// For a general-purpose library: whether it would itself only use sockets here. It then ranks last.
  bool (*only_sockets)(const Settings&) = nullptr;
};

/// Every backend, in the default order of preference. A test may add to it before it makes an endpoint.
std::vector<BackendType>& backend_types();

/// The ports that `rdma` would use, and those that it wouldn't.
std::vector<RdmaPortInfo> describe_rdma_ports(const Settings& settings);

}  // namespace crossdock
