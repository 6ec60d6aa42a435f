#pragma once

#include <array>
#include <memory>
#include <vector>

#include "engine/stream/client_connection.h"
#include "engine/stream/compression_trials.h"
#include "engine/stream/connection_set.h"
#include "engine/transport/backoff.h"
#include "engine/transport/fair_queue.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

/// Carries reads and writes to one peer as messages, over the streams of any StreamBackend. Used under the peer's lock.
///
/// The link cuts sub-transfers into slices, and spreads the slices over its connections. If a connection breaks, the
/// link sends the slices again after a fence. If connections keep breaking, the link hands its slices back to the
/// engine, and stays down until a probe gets a reply.
class StreamLink final : public PeerLink {
 public:
  StreamLink(LinkHost& host, StreamBackend& backend);

  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  void abandon(const SubTransfer& sub_transfer) override;
  Instant last_progress(const SubTransfer& sub_transfer) const override;

  /// The slices that were in flight go back into the queues.
  bool interrupt() override;
  void resume() override;
  void progress(Instant now) override;
  std::size_t connections() const override;
  bool has_stray_writes() const override { return stray_writes_ > 0; }
  Instant progress_of_strays() const override;
  Instant silent_since() const override;
  void replace_silent(Instant cutoff) override;

  // The link's connections call these three. A connection that the link has given up is ignored.
  /// Takes the outcomes of the connection's oldest slices, and returns the slices that it should send next.
  std::vector<Slice> exchange(const ClientConnection& connection, const std::vector<SliceOutcome>& outcomes);
  void connection_ended(const ClientConnection& connection, const Error& why);
  /// `why` is empty if the probe got a reply.
  void probe_ended(const Connection& probe, const std::optional<Error>& why);

 private:
  /// The queue and the connections for either small (express) or large sub-transfers.
  struct TrafficClass {
    TrafficClass(bool is_express, ConnectionSet::Options options)
        : express(is_express), connections(std::move(options)) {}

    bool express;
    FairQueue<Slice> queue;  ///< Each item is the unsent rest of a sub-transfer, or a slice to send again.
    ConnectionSet connections;
    Instant last_reply;
    unsigned failures = 0;  ///< How often connections have failed since `last_reply`.
    /// The last progress of connections that were replaced for being silent. Dialling new ones is not progress.
    Instant silent_from = kNever;
    std::uint64_t slice_bytes = kMaxSliceBytes;
  };

  static std::size_t class_of(const SubTransfer& sub_transfer) { return sub_transfer.nbytes() <= kInlineBytes ? 0 : 1; }
  std::pair<TrafficClass*, ConnectionSlot*> find(const ClientConnection& connection);
  TrafficClass make_class(bool express);
  /// Wakes all connections that have room for what is queued, unless a fence must come first.
  void wake_for_queue(TrafficClass& traffic);
  /// Drops the items at the front of the queue whose transfers are ending.
  static void drop_ended(TrafficClass& traffic);
  static Slice take_slice(TrafficClass& traffic, const ConnectionSlot& slot);
  /// Returns the trials that count the sub-transfer's slices, or null if nothing is left to trials.
  CompressionTrials* trials_for(const SubTransfer& sub_transfer);
  bool may_compress(const SubTransfer& sub_transfer) const;
  /// Decides whether a slice that is about to be sent is to be compressed.
  bool choose_compression(const Slice& slice);
  /// The oldest progress of the connections that owe a reply; kNever if none does.
  static Instant oldest_progress(const TrafficClass& traffic);
  /// Whether silent connections were replaced, and their replacements have received nothing either.
  static bool is_still_silent(const TrafficClass& traffic);
  bool may_replace(const TrafficClass& traffic) const;
  void adapt_slice_size(TrafficClass& traffic, Duration wait) const;
  void uncount_stray(const SentSlice& sent);
  void acknowledge(const SentSlice& sent, const SliceOutcome& outcome, Instant now);
  void connections_failed(TrafficClass& failed, const Error& why);

  StreamBackend& backend_;
  const bool allows_compression_;
  std::array<TrafficClass, 2> classes_;  ///< Indexed by `class_of`.
  CompressionTrials write_trials_;
  CompressionTrials read_trials_;
  std::size_t stray_writes_ = 0;
  Instant redial_at_;  ///< New connections don't dial before this time.
  Backoff backoff_;
  std::shared_ptr<Connection> probe_;
};

}  // namespace crossdock
