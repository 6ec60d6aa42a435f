#pragma once

// The endpoint, and the regions, tickets and peers that it works with. Most programs include only this header.

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/api.h"
#include "crossdock/channel.h"
#include "crossdock/error.h"
#include "crossdock/memory.h"
#include "crossdock/span.h"
#include "crossdock/stats.h"
#include "crossdock/transfer.h"

namespace crossdock {

class GpuWork;
class EndpointParts;
class PeerState;

/// What a ticket lets its holder do. The values are a bit set, and travel on the wire.
enum class Access : std::uint8_t { read = 1, write = 2, read_write = 3 };

/// Memory that an endpoint has registered or allocated. The region ends when it or its endpoint is closed, or when no
/// handle, span, ticket or transfer refers to it any more.
class CROSSDOCK_API Region : public Span {
 public:
  /// For the engine.
  explicit Region(const std::shared_ptr<RegionState>& state);

  Place place() const;
  bool closed() const;
  /// Returns the region's bytes. The result's `keeper` keeps them alive even after `close`.
  Memory memory() const;
  /// Cancels the region's transfers, and revokes every ticket that covers it. After a timeout, `close` can be called
  /// again.
  void close() const;
};

/// Another endpoint. A process that restarts is a new peer.
class CROSSDOCK_API Peer {
 public:
  /// For the engine.
  explicit Peer(std::shared_ptr<PeerState> state) : state_(std::move(state)) {}

  const std::string& name() const;
  const std::string& address() const;
  /// Says, for each transport, where it was chosen or why it was not. Waits for a first connection that is under way.
  std::string explain() const;

  bool operator==(const Peer&) const = default;

  /// For the engine.
  const std::shared_ptr<PeerState>& state() const { return state_; }

 private:
  std::shared_ptr<PeerState> state_;
};

/// An opened ticket. It is a remote span of all the bytes that the ticket covers.
class CROSSDOCK_API Remote : public RemoteSpan {
 public:
  /// For the engine.
  explicit Remote(const std::shared_ptr<RemoteState>& state);

  Access access() const;
  /// Returns the ticket's named spans in order, or none if the ticket has no names.
  std::vector<std::pair<std::string, RemoteSpan>> named_spans() const;
  std::optional<RemoteSpan> named_span(std::string_view name) const;
  /// Returns the description that the owner gave to the span with that name. With no name, returns that of an unnamed
  /// ticket's one span. The result is empty if there is no such span.
  std::string_view description(std::string_view name = {}) const;
  /// Cancels the transfers that use this remote. The ticket stays valid.
  void close() const;
};

CROSSDOCK_API Peer peer_of(const RemoteSpan& span);

/// A pointer to a peer's memory. The owner's revoke waits until the last copy of the Loan has been dropped.
class CROSSDOCK_API Loan {
 public:
  /// For the engine.
  struct Held;
  explicit Loan(std::shared_ptr<Held> held) : held_(std::move(held)) {}

  void* data() const;
  /// Whether the owner is still alive. The memory stays mapped even if it is not.
  bool owner_lives() const;

 private:
  std::shared_ptr<Held> held_;
};

struct Notification {
  Peer peer;
  std::string payload;
};

/// The GPU work that must finish first. By default there is none. Set at most one member.
struct After {
  /// A cudaEvent_t, as it is recorded at the time of the call. The pointer's owner keeps the event from being
  /// destroyed, under the same rules as Memory::keeper.
  std::shared_ptr<void> event;
  /// A cudaStream_t and its device. The work that is queued there at the time of the call counts.
  std::optional<std::pair<void*, int>> stream;

  /// For the engine. Returns the cudaStream_t to follow on each GPU that the memory is on.
  void* (*current_stream)(int device) = nullptr;
  /// For the engine. See `mark_now`.
  std::shared_ptr<GpuWork> marked;
};

/// Captures the work that `after` names at this moment, for a transfer that will be posted later. `device` is the GPU
/// of that transfer's memory.
CROSSDOCK_API After mark_now(const After& after, int device);
/// Whether the work that `mark_now` captured has finished. Throws if the work has failed.
CROSSDOCK_API bool is_done(const After& marked);

struct TransferOptions {
  std::optional<std::string> notify;  ///< A notification, which the peer gets after the data and the signal.
  std::optional<RemoteSpan> signal;   ///< A 64-bit word, which goes up by one after the data has arrived.
  After after;
};

struct NamedSpan {
  std::string name;
  Span span;
  /// Bytes that travel in the ticket, and mean nothing to the engine. Python puts a tensor's dtype, shape and strides
  /// here.
  std::string description;
};

/// An option that is not set comes from its CROSSDOCK_* variable, or else from its default.
struct EndpointOptions {
  std::optional<std::string> name;
  std::optional<std::string> listen;  ///< "host" or "host:port", or several with commas between them.
  std::optional<std::vector<std::string>> transports;
  std::optional<Duration> timeout;
  /// Any settings, by name, with their values as text. The fields above take precedence.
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
  /// Allocates zeroed memory that peers on this host can map.
  Region allocate(std::uint64_t nbytes, Place place = {});
  /// Registers memory through the registration cache, for as long as a span, transfer or ticket refers to it.
  Span borrow(Memory memory);

  /// These two return a ticket, which any peer that gets it can open.
  std::string export_span(const Span& span, Access access = Access::read_write, const After& after = {},
                          std::string description = {});
  std::string export_named(std::span<const NamedSpan> spans, Access access = Access::read_write,
                           const After& after = {});
  /// Makes the ticket invalid at once. When the returned transfer has succeeded, the ticket is fenced: no access
  /// through it can touch the memory any more.
  [[nodiscard]] Transfer revoke(std::string_view ticket);
  Remote open(std::string_view ticket);
  /// Maps the remote for code that runs where `local` memory is. Returns nothing unless the ticket covers one run, and
  /// its route is a mapping. The ticket must allow both reading and writing. The call waits for the owner.
  std::optional<Loan> map(const Remote& remote, Place local);

  Transfer write(const Span& source, const RemoteSpan& target, TransferOptions options = {});
  Transfer read(const RemoteSpan& source, const Span& target, TransferOptions options = {});
  Transfer fetch_add(const RemoteSpan& word, std::uint64_t value);
  Transfer compare_swap(const RemoteSpan& word, std::uint64_t expected, std::uint64_t desired);
  /// Returns the word once it is at least `value`. If the timeout runs out, returns the word as it is then.
  std::uint64_t wait_signal(const Span& word, std::uint64_t value, Duration timeout);

  /// Sends a notification, but only once all the transfers in `after` have succeeded.
  Transfer notify(const Peer& peer, std::string payload, std::span<const Transfer> after = {});
  /// As `notify`, but the transfer has no timeout, and waits while the peer's queue is full. Each such notification
  /// arrives once, and they arrive in the order in which they were posted.
  Transfer notify_until_delivered(const Peer& peer, std::string payload);
  /// Takes all queued notifications that start with `prefix`. If there are none, waits up to `timeout` for one.
  std::vector<Notification> notifications(Duration timeout = {}, std::string_view prefix = {});

  /// Makes a channel, which is closed with the endpoint at the latest.
  Channel channel(const ChannelOptions& options = {});

  Stats stats() const;
  /// Finishes the transfers whose handles were dropped, cancels the other transfers, and revokes all tickets. Each of
  /// those steps waits for up to `timeout`, which is `timeout()` by default.
  ///
  /// If the fence times out, `close` throws, and can be called again. Otherwise the endpoint is closed, and `close`
  /// throws the first error of a transfer that had no handle left to report it. `Region::close` and `Remote::close`
  /// throw in the same ways.
  void close(std::optional<Duration> timeout = {});

  /// For the engine. As `close`, but the threads stop whatever happens. Memory that can't be fenced in time is kept
  /// alive for ever.
  void close_regardless(std::optional<Duration> timeout = {}) noexcept;

 private:
  std::shared_ptr<EndpointParts> parts_;
};

}  // namespace crossdock
