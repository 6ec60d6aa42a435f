#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/api.h"
#include "crossdock/error.h"
#include "crossdock/memory.h"
#include "crossdock/span.h"
#include "crossdock/stats.h"
#include "crossdock/transfer.h"

namespace crossdock {

class GpuWork;
class EndpointParts;
class PeerState;

/// A bit set. The values travel on the wire.
enum class Access : std::uint8_t { read = 1, write = 2, read_write = 3 };

/// Registered memory. It lives until it or its endpoint is closed, or until no handle, span, ticket or transfer is
/// left.
class CROSSDOCK_API Region : public Span {
 public:
  /// For the engine.
  explicit Region(const std::shared_ptr<RegionState>& state);

  Place place() const;
  bool closed() const;
  /// The bytes, with a keeper that holds them past `close`.
  Memory memory() const;
  /// Cancels its transfers and revokes every ticket that covers it. After a timeout it can be called again.
  void close() const;
};

/// Another endpoint, for as long as that one lives: a restart makes another peer.
class CROSSDOCK_API Peer {
 public:
  /// For the engine.
  explicit Peer(std::shared_ptr<PeerState> state) : state_(std::move(state)) {}

  const std::string& name() const;
  const std::string& address() const;
  /// Each transport: where it was chosen, or why not. Waits for a first contact that is under way.
  std::string explain() const;

  bool operator==(const Peer&) const = default;

  /// For the engine.
  const std::shared_ptr<PeerState>& state() const { return state_; }

 private:
  std::shared_ptr<PeerState> state_;
};

/// An opened ticket.
class CROSSDOCK_API Remote : public RemoteSpan {
 public:
  /// For the engine.
  explicit Remote(const std::shared_ptr<RemoteState>& state);

  Access access() const;
  /// In order; none if the ticket has no names.
  std::vector<std::pair<std::string, RemoteSpan>> named_spans() const;
  std::optional<RemoteSpan> named_span(std::string_view name) const;
  /// What the owner said of the span with that name; with no name, of an unnamed ticket's one span. Otherwise empty.
  std::string_view description(std::string_view name = {}) const;
  /// Cancels its transfers. The ticket stays valid.
  void close() const;
};

CROSSDOCK_API Peer peer_of(const RemoteSpan& span);

/// A peer's memory, as a pointer. Until its last copy is dropped it counts as a copy in flight: the owner's revoke
/// waits.
class CROSSDOCK_API Loan {
 public:
  /// For the engine.
  struct Held;
  explicit Loan(std::shared_ptr<Held> held) : held_(std::move(held)) {}

  void* data() const;
  /// The memory stays mapped even if not.
  bool owner_lives() const;

 private:
  std::shared_ptr<Held> held_;
};

struct Notification {
  Peer peer;
  std::string payload;
};

/// The GPU work that must finish first; none by default. At most one way is set.
struct After {
  /// A cudaEvent_t, as it is recorded now. The pointer's owner keeps it from being destroyed, as with Memory::keeper.
  std::shared_ptr<void> event;
  /// A cudaStream_t and its device: the work queued there now.
  std::optional<std::pair<void*, int>> stream;

  /// For the engine. Gives a cudaStream_t for each GPU that the memory is on: the work queued there now.
  void* (*current_stream)(int device) = nullptr;
  /// For the engine. See `mark_now`.
  std::shared_ptr<GpuWork> marked;
};

/// The work that `after` names at this moment, for a transfer that is posted later. `device` is that of its memory.
CROSSDOCK_API After mark_now(const After& after, int device);
/// For a result of `mark_now`. Throws if the work has failed.
CROSSDOCK_API bool is_done(const After& marked);

struct TransferOptions {
  std::optional<std::string> notify;  ///< Delivered after the data and the signal.
  std::optional<RemoteSpan> signal;   ///< This 64-bit word goes up by one after the data.
  After after;
};

struct NamedSpan {
  std::string name;
  Span span;
  /// Travels in the ticket, and means nothing to the engine. Python puts a tensor's dtype, shape and strides here.
  std::string description;
};

/// What is unset comes from the CROSSDOCK_* variables, then from the defaults.
struct EndpointOptions {
  std::optional<std::string> name;
  std::optional<std::string> listen;  ///< "host" or "host:port".
  std::optional<std::vector<std::string>> transports;
  std::optional<Duration> timeout;
  /// Any setting, by its name and as text. The fields above beat these.
  std::map<std::string, std::string> settings;
};

/// Serves this process's memory to the holders of its tickets, and reaches the memory of others.
/// Every call is thread-safe. Posting never waits for a peer. docs/api.md states the promises.
class CROSSDOCK_API Endpoint {
 public:
  explicit Endpoint(const EndpointOptions& options = {});
  ~Endpoint() { close_regardless(); }
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;

  const std::string& name() const;
  const std::string& address() const;
  std::vector<std::string> transports() const;
  Duration timeout() const;
  bool closed() const;

  Region register_memory(Memory memory);
  /// Zeroed memory that local peers can map.
  Region allocate(std::uint64_t nbytes, Place place = {});
  /// Registers through the cache, for as long as a span, transfer or ticket refers to the memory.
  Span borrow(Memory memory);

  std::string export_span(const Span& span, Access access = Access::read_write, const After& after = {},
                          std::string description = {});
  std::string export_named(std::span<const NamedSpan> spans, Access access = Access::read_write,
                           const After& after = {});
  /// The ticket is revoked at once. When the transfer succeeds, nothing more can land through it.
  [[nodiscard]] Transfer revoke(std::string_view ticket);
  Remote open(std::string_view ticket);
  /// For code that runs where memory of that place is. Nothing unless the ticket is one range, on a route that maps it.
  /// It needs "rw" access, and waits for the owner.
  std::optional<Loan> map(const Remote& remote, Place local);

  Transfer write(const Span& source, const RemoteSpan& target, TransferOptions options = {});
  Transfer read(const RemoteSpan& source, const Span& target, TransferOptions options = {});
  Transfer fetch_add(const RemoteSpan& word, std::uint64_t value);
  Transfer compare_swap(const RemoteSpan& word, std::uint64_t expected, std::uint64_t desired);
  /// Returns the word once it is at least `value`, or what it is when timeout runs out.
  std::uint64_t wait_signal(const Span& word, std::uint64_t value, Duration timeout);

  /// Sent only once all of `after` have succeeded.
  Transfer notify(const Peer& peer, std::string payload, std::span<const Transfer> after = {});
  /// Has no timeout, and waits while the peer's queue is full. These arrive once, and in order among themselves.
  Transfer notify_until_delivered(const Peer& peer, std::string payload);
  /// Takes all that start with `prefix`, waiting for the first.
  std::vector<Notification> notifications(Duration timeout = {}, std::string_view prefix = {});

  Stats stats() const;
  /// Finishes the transfers whose handles were dropped, cancels the rest, and revokes its tickets. It waits for each of
  /// those for `timeout`, or else `timeout()`. It throws if the fence times out, and can then be called again; or,
  /// once closed, with the first error that no handle could show. `Region::close` and `Remote::close` do likewise.
  void close(std::optional<Duration> timeout = {});

  /// For the engine. As `close`, but the threads stop whatever happens. Memory that can't be fenced in time is kept
  /// alive for ever.
  void close_regardless(std::optional<Duration> timeout = {}) noexcept;

 private:
  std::shared_ptr<EndpointParts> parts_;
};

}  // namespace crossdock
