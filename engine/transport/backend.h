#pragma once

// What the engine asks of a transport. The engine validates, slices, retries, times out and stages; a backend only says
// what it can reach, and moves bytes. To write one, implement one of these three:
//
//   MappedBackend   engine/transport/mapped_backend.h   maps a peer's memory, and copies it
//   StreamBackend   engine/stream/stream_backend.h      carries bytes in order
//   Nic             engine/rdma/nic.h                   reads and writes one-sidedly
//
// and add a row to the table in backends/backends.cc.

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "crossdock/stats.h"
#include "engine/memory/buffer.h"
#include "engine/transport/context.h"
#include "engine/transport/greeting.h"
#include "engine/transport/peer_info.h"
#include "engine/transport/peer_link.h"
#include "engine/transport/stream.h"

namespace crossdock {

class ConnectionBudget;

/// What a holder needs in order to import a buffer. Only the backend that made it reads it.
struct MemoryHandle {
  std::string bytes;
  std::vector<os::Fd> descriptors;
};

/// A holder's request for a MemoryHandle, as the owner's backend sees it.
struct ExportRequest {
  const PeerInfo& peer;
  std::uint64_t position = 0;  ///< See ImportRequest.
  bool writable = true;
};

/// One backend's attempt to join one kind of local memory to one buffer of a peer.
struct ImportRequest {
  PeerInfo peer;
  Place local;
  RemoteBuffer remote;
  /// For a buffer that takes several handles: where the next one starts, and what has been made of the earlier ones.
  std::uint64_t position = 0;
  std::shared_ptr<ImportedMemory> partial;
};

/// How a backend reaches a buffer of a peer. With neither a link nor a factory, the bytes go as the backend's messages.
struct Route {
  Link* link = nullptr;            ///< A link that the backend owns, and shares among peers.
  LinkFactory* factory = nullptr;  ///< Or else what makes the peer's own link.
  /// What the link adds to an offset in the buffer. It is valid while `memory` lives.
  std::uint64_t address = 0;
  std::shared_ptr<ImportedMemory> memory;
  /// Why the backend could not take a faster path. The user is told.
  std::string fallback_reason;
  /// Whether an atomic through `address` is atomic with the owner's own.
  bool native_atomics = true;
};

/// The owner's end of a rail. The NIC serves it, so it needs no attention. Once it has been destroyed, which may block,
/// nothing touches the owner's memory through it.
class AcceptedRail {
 public:
  virtual ~AcceptedRail() = default;

  /// What the holder's end connects to.
  virtual std::string address() const = 0;
};

/// How a backend lets a holder reach the owner's memory directly: by a mapping, or by a NIC's keys. Thread-safe.
class MemorySharing {
 public:
  /// Whether an import is worth a try. If not, the bytes go as the backend's messages.
  virtual bool can_import(const ImportRequest& /*request*/) const { return true; }
  /// Runs on the owner's blocking pool. Throws if the buffer can't be shared.
  virtual MemoryHandle export_memory(const Buffer& buffer, const ExportRequest& request) = 0;
  /// Runs on the holder's blocking pool. Throws the reason if it fails. Returns nothing if it needs another handle,
  /// from the request's new `position` on.
  virtual std::optional<Route> import_memory(ImportRequest& request, const MemoryHandle& handle) = 0;

  /// Whether a holder that isn't local may map the buffer. Each revoke must then ask that holder to drain.
  virtual bool maps_remotely(const Buffer& /*buffer*/, const PeerInfo& /*peer*/) const { return false; }

  /// Whether the handles are NIC keys. The owner takes those back by closing the holder's rails.
  virtual bool shares_keys() const { return false; }
  /// Connects the owner's end of a rail. Runs on the connect pool.
  virtual std::unique_ptr<AcceptedRail> accept_rail(const RailCall& /*call*/) { throw Malformed("no such transport"); }

 protected:
  ~MemorySharing() = default;
};

/// How a backend carries reads and writes as messages, which a thread of the owner's serves. Thread-safe.
class Messaging : public LinkFactory {
 public:
  /// Makes the holder's end of a stream, with a socket that it gets from the greeting. It must not block, and several
  /// threads may call it at once. If the backend can't work for now, this call or the stream throws `no_route`.
  virtual std::unique_ptr<Stream> dial(const PeerInfo& peer, const Greeting& greeting) = 0;
  /// Makes the owner's end of a stream, from a socket whose TLS handshake has just ended. It must not block.
  virtual std::unique_ptr<Stream> accept(const PeerInfo& peer, FramedStream socket,
                                         std::span<const os::Fd> descriptors) = 0;
  /// Whether the streams are quicker than the control connection, so that atomics and notifications should take one.
  virtual bool carries_calls() const { return false; }
  /// What limits the streams of both ends, if the backend's are cheap enough to close and to make again.
  virtual ConnectionBudget* budget() { return nullptr; }

 protected:
  ~Messaging() = default;
};

/// One transport of one endpoint. Thread-safe.
class Backend {
 public:
  /// The name must be a string literal.
  explicit Backend(std::string_view name) : name_(name) {}
  virtual ~Backend() = default;

  std::string_view name() const { return name_; }

  // These four are called under a lock, so they must be quick.
  /// Why the backend can carry nothing to this peer; empty if it may.
  virtual std::string unreachable_reason(const PeerInfo& /*peer*/) const { return {}; }
  /// Why the backend can't join these two kinds of memory; empty if it is worth a try.
  virtual std::string unsuitable_reason(const ImportRequest& /*request*/) const { return {}; }
  virtual bool takes_any_memory() const { return true; }
  /// What else `explain()` should say of the backend and this peer, such as that a library only uses sockets.
  virtual std::string remark(const PeerInfo& /*peer*/) const { return {}; }

  /// A backend has one of these two, or both.
  virtual MemorySharing* sharing() { return nullptr; }
  virtual Messaging* messaging() { return nullptr; }

  virtual void add_stats(Stats& /*stats*/) const {}

  /// Ends the backend's own threads, and drops the sub-transfers that its links still hold. It may block. The
  /// endpoint's transfers have ended, and its threads have stopped.
  virtual void stop() {}

 private:
  friend class BackendList;

  std::string_view name_;
  bool is_cleartext_fallback_ = false;  ///< The backend ranks below tcp, and may use sockets that it doesn't encrypt.
};

/// One row of the table of backends.
struct BackendType {
  std::string_view name;
  std::string_view summary;
  /// Whether the backend uses local sockets and control pages.
  bool local;
  /// Why this machine can't use the backend; empty if it can. Only a thorough check may start a driver or load a large
  /// library.
  std::string (*unavailable_reason)(const Settings&, bool thorough);
  std::unique_ptr<Backend> (*make)(const BackendContext&);
  /// For a general-purpose library: whether it may itself only use sockets here. It then ranks last.
  bool (*only_sockets)(const Settings&) = nullptr;
  /// Adds the backend's devices to what `info()` reports.
  void (*add_info)(const Settings&, Info&) = nullptr;
};

/// Every backend, in the default order of preference. backends/backends.cc defines it. A test may add to it before it
/// makes an endpoint.
std::vector<BackendType>& backend_types();

}  // namespace crossdock
