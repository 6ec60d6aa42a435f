#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "engine/stream/connection.h"
#include "engine/stream/connection_scaler.h"
#include "engine/stream/slice.h"
#include "engine/stream/slice_window.h"

namespace crossdock {

struct SentSlice {
  Slice slice;
  SliceWindow::Mark mark;
  bool stray = false;  ///< The slice belongs to a write that has failed.
};

/// The place of one connection, which is dialled when it is first needed.
struct ConnectionSlot {
  unsigned index = 0;
  std::shared_ptr<Connection> connection;
  std::deque<SentSlice> sent;  ///< The slices in flight, oldest first.
  SliceWindow window;
  Instant dialled;
  Instant waiting_since;  ///< When the wait for the next reply began.
};

/// The connections that take slices from one queue. The set decides which of them are open, and which has room for how
/// much. Used under the peer's lock.
///
/// A set either has a fixed number of connections, or it scales. In a set that scales, all connections but the first
/// are extra. An extra connection gets no slice until the owner has admitted it, so its refusal needs no fence.
class ConnectionSet {
 public:
  struct Options {
    unsigned least = 1;
    unsigned most = 0;  ///< The set scales up to this number. With 0, it has just `least`.
    std::size_t queue_depth = 1;
    std::function<std::shared_ptr<Connection>(bool extra)> make_connection;
  };

  explicit ConnectionSet(Options options);

  std::deque<ConnectionSlot>& slots() { return slots_; }
  const std::deque<ConnectionSlot>& slots() const { return slots_; }
  ConnectionSlot* find(const Connection& connection);
  bool is_extra(const ConnectionSlot& slot) const { return scaler_ && slot.index > 0; }

  /// Wakes the least busy connection, or all of them if `bytes` are worth spreading. With `skip_least_busy`, the caller
  /// wakes that one itself. Returns the least busy slot.
  ConnectionSlot& wake(std::uint64_t bytes, bool skip_least_busy);

  /// How many slices a connection may take in one step, so that the first to wake doesn't take them all.
  std::size_t batch() const { return active() > 1 ? 2 : options_.queue_depth; }
  bool has_room(const ConnectionSlot& slot) const;
  /// How long the slot's next slice may be, if `bytes` in all are to be spread.
  std::uint64_t slice_bytes(const ConnectionSlot& slot, std::uint64_t bytes) const;
  void add_slice(ConnectionSlot& slot, Slice slice);
  /// Removes the slot's oldest slice, which has its reply. `queued` says that other slices wait in the queue.
  SentSlice finish_slice(ConnectionSlot& slot, std::uint64_t saved_bytes, Instant now, bool queued);

  /// Opens and closes connections as is due, after a step of the slot's. Returns whether the set has changed so that
  /// it must be woken again for what is queued.
  bool adjust(ConnectionSlot& slot, bool queued);
  /// Empties a slot whose connection has no slices.
  void close(ConnectionSlot& slot);
  /// The slot's extra connection was refused, or has failed with no slices.
  void on_extra_lost(ConnectionSlot& slot);

 private:
  unsigned active() const { return scaler_ ? scaler_->active() : options_.least; }
  bool has_grown() const { return scaler_ && scaler_->has_grown(); }
  bool has_slices() const;
  bool takes_slices(const ConnectionSlot& slot) const;
  double load(const ConnectionSlot& slot) const;
  bool is_joining(const ConnectionSlot& slot, Instant now) const;
  void open(ConnectionSlot& slot);
  void open_extras();
  /// Puts off dialling, because one of the two endpoints has no room for more connections.
  void pause_extras();

  const Options options_;
  std::deque<ConnectionSlot> slots_;  ///< It only grows, so references to slots stay valid.
  std::optional<ConnectionScaler> scaler_;
  DelayTarget target_;
  Instant sampled_at_;         ///< The time before this has been reported to the scaler, or was idle.
  bool rescaled_ = false;      ///< The scaler has changed its numbers since the last `adjust`.
  bool wants_extras_ = false;  ///< Some active slots are still to be dialled.
  Duration extras_pause_{};
  Instant extras_from_;  ///< No extra connection is dialled before this time.
};

}  // namespace crossdock
