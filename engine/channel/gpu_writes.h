#pragma once

// A channel's writes to memory that a GPU of this process has mapped. The channel's thread queues each copy itself.

#include <list>

#include "engine/channel/transfer_writes.h"
#include "engine/transport/gpu_link.h"

namespace crossdock {

/// A target, as a GPU reaches it. Immutable.
struct MappedTarget {
  std::shared_ptr<const TicketRoute> route;  ///< Keeps the mapping.
  const GpuLink* link = nullptr;
  std::uint64_t shift = 0;  ///< What turns an offset in the ticket into an address.
  /// Set if the counters are mapped too. Otherwise an ordinary transfer raises them.
  std::shared_ptr<const TicketRoute> counters_route;
  std::uint64_t counters = 0;
};

/// A stream can store a word but can't add to one. So a copy ends by setting a flag in this process, and `progress`
/// then raises the counter with a CPU atomic, which is atomic with every other. Used under the channel's lock.
class GpuWrites {
 public:
  using FailTarget = std::function<void(Channel::TargetId, const Error&)>;

  GpuWrites(TransferWrites& transfers, Duration timeout, WriteEnded on_ended, FailTarget fail_target)
      : transfers_(transfers),
        timeout_(timeout),
        on_ended_(std::move(on_ended)),
        fail_target_(std::move(fail_target)) {}

  void add(SpanWrite write, std::shared_ptr<const MappedTarget> mapped);
  bool empty() const { return waiting_.empty() && copying_.empty(); }
  /// Ends the writes whose copies are done, and starts others. If none has moved for the timeout, their targets fail.
  void progress();

  bool any_of(const WriteFilter& chosen) const;
  /// Ends those of the writes that haven't started. A copy can't be stopped.
  void cancel_waiting(const WriteFilter& chosen);

 private:
  /// Counts as a copy in flight through a ticket, for which the owner's revoke waits.
  struct LeaveCount {
    void operator()(InflightCount* count) const { count->leave(); }
  };
  using Entered = std::unique_ptr<InflightCount, LeaveCount>;

  /// Members are destroyed in reverse order, so the copy ends before the count is left, and the mapping goes last.
  struct Copy {
    SpanWrite write;
    std::shared_ptr<const MappedTarget> mapped;
    Entered entered;
    std::unique_ptr<GpuWork> work;
    bool is_kernel = false;
  };

  /// Returns false if the GPU has no room for the copy now. Sets no `work` if the write needs no more attention.
  bool launch(Copy& copy);
  /// Returns whether the copy has ended, in which case so has this class's part of the write.
  bool poll(Copy& copy);
  void count(Copy& copy);
  void time_out();

  TransferWrites& transfers_;
  const Duration timeout_;
  const WriteEnded on_ended_;
  const FailTarget fail_target_;
  Instant last_progress_;
  std::list<Copy> waiting_;
  std::list<Copy> copying_;
};

}  // namespace crossdock
