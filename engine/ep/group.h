#pragma once

// One rank's side of expert-parallel dispatch and combine. docs/experts.md describes what they do, and
// docs/internals/experts.md how.

#include <memory>
#include <optional>
#include <vector>

#include "engine/ep/options.h"
#include "engine/ep/protocol/calls.h"
#include "engine/ep/proxy_stats.h"

namespace crossdock::ep {

/// What a dispatch has learnt by the time that its rows can be placed.
struct ReceivedRows {
  std::int64_t count = 0;
  /// If set, the rows must be placed here, and their scales at `scales_offset` in it. On a GPU this is the call's own
  /// `segment`.
  std::optional<Memory> pooled;
  std::int64_t scales_offset = 0;
  // Only an exact dispatch sets these three.
  std::vector<int> counts;
  int most_tokens = -1;     ///< Of any rank.
  bool overflowed = false;  ///< Some rank had too many tokens, and sent none. Every rank learns this.
};

/// The size of a dispatch's handle, and where a caller finds the fields that it may read.
struct HandleLayout {
  /// A strided array within the handle. Its offset and strides count elements of the field's own type.
  struct View {
    std::vector<std::int64_t> shape;
    std::vector<std::int64_t> strides;
    std::int64_t offset = 0;
  };

  std::int64_t words = 0;
  View tokens;  ///< int32, by source rank: how many tokens the source dispatched.
  // The fields of each Entry, by source rank, token and k.
  View experts;  ///< int16
  View rows;     ///< int32
  View weights;  ///< float32
};

struct GroupInfo {
  std::vector<int> nodes;  ///< Each rank's node.
  std::vector<int> masked;
  std::int64_t sms = 0;
  std::int64_t buffer_bytes = 0;       ///< With the pool.
  std::optional<Place> relay;          ///< Where the messages between nodes are, if there are several.
  std::int64_t in_place_combines = 0;  ///< Those whose input was read in place, since the rank last joined.
  ProxyStats proxy;
  std::int64_t pool_bytes = 0;
  /// On a GPU, the caller cuts the pool into segments of this size. It is 0 if no peer would use them.
  std::int64_t segment_bytes = 0;
  bool may_stream = false;  ///< The largest calls don't fit the buffers.
  bool in_flight = false;   ///< Some call is between its halves.
};

/// What a call leaves to its second half.
struct Unsent {
  /// The input did not fit the buffers, so the second half reads it too.
  bool holds_input = false;
  /// Peers may wait for this rank's second half. It must then come before any half of the next call that waits for
  /// peers, which is every half but the first of a dispatch that isn't single-phase.
  bool holds_up_peers = false;
};

/// Every rank makes the same calls in the same order, and on a GPU orders them on one stream.
///
/// A call has two halves. The first sends, and returns a call slot. The second takes that slot, and receives. At most
/// kCallSlots calls may be between their halves.
///
/// Every long wait checks the thread's InterruptScope. A call that is interrupted fails the group.
class CROSSDOCK_API ExpertGroup {
 public:
  /// Collective. If any rank's options are invalid or differ, every rank throws std::invalid_argument.
  ExpertGroup(GroupOptions options, const AllGather& all_gather);
  ~ExpertGroup();

  // Dispatch. Its second half has two parts, so that the caller can allocate the outputs between them.
  int send_tokens(const Routing& routing, DispatchCall call, void* stream);
  /// For an exact dispatch, this waits for the device, and throws if the group has failed.
  ReceivedRows await_tokens(int slot, void* stream);
  void place_tokens(int slot, const DispatchOutputs& outputs, void* stream);

  // Combine.
  int send_results(const Routing& routing, CombineCall call, void* stream);
  void sum_results(int slot, void* output, void* stream);

  Unsent unsent(int slot) const;

  /// Fails the group on every rank. The caller does this for a call whose second half will never come.
  void abandon(void* stream);
  /// A mask can be lifted only until a call has gone on without that rank. After that, only `rejoin` and `regroup` do.
  void set_mask(int rank, bool masked, void* stream);
  void read_masks(int* masks, void* stream);

  HandleLayout handle_layout(const Routing& routing) const;
  /// Returns memory that peers can read in place, if the pool has enough. On a GPU the caller takes the whole pool
  /// once, and manages it.
  std::optional<Memory> take_from_pool(std::uint64_t nbytes);
  /// Throws if a step has failed. It doesn't wait for the device.
  void check() const;
  GroupInfo info() const;
  /// How often this rank has left. Handles and calls from before then are stale.
  std::int64_t departures() const;
  /// Tells the group that a call is being captured in a CUDA graph, which must stay harmless after the group has
  /// closed.
  void mark_captured();

  // These four never wait.
  Stats stats() const;
  Duration timeout() const;
  /// Whether the caller is a signal handler that runs within one of this group's waits. There, `leave` and `close` only
  /// end that wait, and must be called again after it.
  bool in_signal_handler() const;
  /// Whether a close needs the waiting call to end. The `all_gather` of a `rejoin` should then throw.
  bool is_close_pending() const;

  /// Ends this rank's waits, on the device too, and so fails the group. A later `close` then hardly waits.
  void interrupt();

  // The device must be idle for these four.
  /// Collective: each other rank rejoins too, or constructs a new group. Only the sizes and `late_timeout` are taken
  /// from the options. Captured calls stay valid if no size has shrunk, and the nodes are the same.
  void rejoin(const GroupOptions& options, const AllGather& all_gather);
  /// For a group that masks failures. It is a `rejoin` of the ranks that are still there, which needs no AllGather. The
  /// others start masked: see RollCall::take. `masked` lists ranks that may be left out although no step has masked
  /// them. If all ranks come, and none has failed or gone on without another, nothing changes.
  void regroup(const std::vector<int>& masked);
  /// Unmaps the peers' memory, so that they can close.
  void leave();
  /// Leaves, and waits until the peers have left too: for the timeout at most, and only briefly if a rank is known to
  /// be stuck. Returns false if a peer still maps this rank's memory, which is then kept until a later `close`
  /// succeeds.
  bool close();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace crossdock::ep
