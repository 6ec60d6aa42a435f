#pragma once

#include <array>
#include <deque>
#include <memory>
#include <vector>

#include "engine/stream/client_connection.h"
#include "engine/transport/backoff.h"
#include "engine/transport/fair_queue.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

/// Reads and writes as messages, over the streams of any backend. It slices sub_transfers, spreads the slices over
/// connections, and sends them again if a connection breaks; if connections keep breaking, it is down until a probe
/// gets through. Used under the peer's lock.
class StreamLink final : public PeerLink {
 public:
  StreamLink(LinkHost& host, StreamBackend& backend);

  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  void abandon(const SubTransfer& sub_transfer) override;
  Instant last_progress(const SubTransfer& sub_transfer) const override;

  /// What the connections carried is queued again.
  bool interrupt() override;
  void resume() override;
  void progress(Instant now) override;
  std::size_t connections() const override;
  bool has_stray_writes() const override { return stray_writes_ > 0; }
  Instant progress_of_strays() const override;
  Instant silent_since() const override;
  void replace_silent(Instant cutoff) override;

  /// The connection says how its oldest slices ended, and gets as many new ones as it has room for.
  std::vector<Slice> exchange(const ClientConnection& connection, const std::vector<SliceStatus>& outcomes);
  void lane_ended(const ClientConnection& connection, const Error& why);
  /// With no error if it was answered.
  void probe_ended(const Connection& probe, const std::optional<Error>& why);

 private:
  struct Sent {
    Slice slice;
    bool stray = false;
  };
  struct ConnectionSlot {
    std::shared_ptr<ClientConnection> connection;
    std::deque<Sent> sent;
    Instant awaited_since;  ///< Its next reply.
  };
  /// The sub_transfers of one size, and the connections that carry them.
  struct TrafficClass {
    bool express = false;
    FairQueue<Slice> queue;
    std::vector<ConnectionSlot> tracks;
    Instant last_reply;
    unsigned failures = 0;  ///< Since then.
    /// The last progress of connections that were replaced for their silence. Dialling new ones is no progress.
    Instant fell_silent = kNever;
    std::uint64_t slice_bytes = kMaxSliceBytes;
  };

  static std::size_t class_of(const SubTransfer& sub_transfer) { return sub_transfer.nbytes() <= kInlineBytes ? 0 : 1; }
  std::pair<TrafficClass*, ConnectionSlot*> find(const ClientConnection& connection);
  ConnectionSlot* rouse(TrafficClass& group, std::uint64_t bytes, bool leave_first);
  static void drop_ended(TrafficClass& group);
  static Slice cut(TrafficClass& group);
  static Instant oldest_progress(const TrafficClass& group);
  static bool is_still_silent(const TrafficClass& group);
  bool may_replace(const TrafficClass& group) const;
  void fit_slices(TrafficClass& group, Duration wait) const;
  void release(const Sent& sent);
  void acknowledge(const Sent& sent, SliceStatus status);
  void lanes_failed(TrafficClass& culprit, const Error& why);

  StreamBackend& backend_;
  std::array<TrafficClass, 2> classes_;
  std::size_t stray_writes_ = 0;
  Instant redial_;
  Backoff backoff_;
  std::shared_ptr<Connection> probe_;
};

}  // namespace crossdock
