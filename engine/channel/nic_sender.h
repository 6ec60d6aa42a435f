#pragma once

#include "crossdock/channel.h"
#include "engine/channel/key_table.h"
#include "engine/channel/nic_connection.h"
#include "engine/channel/ring.h"
#include "engine/os/mapping.h"
#include "engine/rdma/nic_set.h"

namespace crossdock {

using ChannelCompletions = Ring<Channel::Completion>;

/// The holder's end of a target that a NIC reaches. It turns writes into work requests on one queue pair. It allocates
/// only when it is made, and when it is given a source. Used under the channel's lock.
///
/// A counted write's last request carries the immediate, and the write succeeds once the owner has acknowledged that.
/// Nothing is ever sent again, because an immediate could then count twice.
class NicSender {
 public:
  /// The memory into which the flushing reads go.
  struct Scratch {
    os::Mapping page{4096};
    std::unique_ptr<MemoryRegion> region;
  };

  struct Parts {
    NicSet& nics;
    std::size_t nic;
    std::unique_ptr<QueuePairs> queue_pair;
    KeyTable target;
    std::uint64_t target_bytes;
    /// Set if an immediate could become visible before its bytes, as in an older GPU's memory. Each write then ends
    /// with a read, and its immediate follows in an empty write once that read has completed.
    std::shared_ptr<Scratch> flush;
  };

  static constexpr unsigned kDepth = 512;

  NicSender(Parts parts, const ChannelOptions& options, Duration timeout);

  NicSet& nics() const { return nics_; }
  std::size_t nic() const { return nic_; }
  NicConnection& connection() { return connection_; }
  /// An empty table drops the source's keys.
  void set_source(Channel::SourceId source, KeyTable keys);

  /// The caller has checked the write's ranges, and that fewer than `depth` writes are unfinished.
  Channel::PostResult post(const Channel::Write& write);
  /// These two throw if the queue pair has failed or stalled, or the owner has broken the protocol.
  void send();
  void progress(ChannelCompletions& out);

  bool idle() const { return writes_.empty(); }
  /// Whether the NIC may yet read from the source.
  bool reads(Channel::SourceId source) const;
  /// Adds what has been written to the endpoint's statistics.
  void count_traffic();

  /// Takes the last completions, and then gives the queue pair away.
  std::unique_ptr<QueuePairs> release(ChannelCompletions& out);
  /// Ends every write. The queue pair has been destroyed.
  void fail_all(Fault fault, ChannelCompletions& out);

 private:
  struct QueuedWrite {
    std::uint64_t user_data = 0;
    Channel::TargetId target{};
    Channel::SourceId source{};
    std::uint64_t nbytes = 0;
    std::uint32_t unsent_requests = 0;
    std::uint32_t immediate = 0;  ///< 0 if the write isn't counted.
  };
  struct PostedChain {
    std::uint64_t writes_sent = 0;  ///< When the chain is done, so are the writes before this position.
    std::uint32_t requests = 0;
  };

  /// Appends the write's requests, and returns false if they don't fit.
  bool append_requests(const Channel::Write& write, QueuedWrite& queued);
  /// These two append requests for the blocks at `next`, and advance it unless they return false. The first takes only
  /// the usual case, in which each side has one key and each block is one request.
  bool append_whole(const KeyTable& source, std::span<const Channel::Block> blocks, std::size_t& next,
                    QueuedWrite& queued);
  bool append_split(const KeyTable& source, std::span<const Channel::Block> blocks, std::size_t& next,
                    QueuedWrite& queued);
  void compact();
  bool send_chain();
  void send_immediates();
  /// An immediate of 0 stands for none.
  void post_chain(std::span<const WorkRequest> requests, std::span<const Sge> sges, std::uint32_t immediate);
  /// Returns whether there was any completion.
  bool poll_completions();
  void finish_writes(ChannelCompletions& out);
  bool window_is_full() const { return counts_sent_ - counts_acknowledged_ == kCountWindow; }

  NicSet& nics_;
  const std::size_t nic_;
  const Duration timeout_;
  const KeyTable target_;
  std::vector<KeyTable> sources_;
  const std::shared_ptr<Scratch> flush_;
  NicConnection connection_;  ///< After the keys and the scratch memory, so that it is destroyed before them.
  const std::uint64_t request_bytes_;
  const std::uint32_t inline_bytes_;

  /// The requests from `first_request_` up to `last_request_` have yet to be posted. Each has the Sge of the same
  /// index, but an empty request uses none.
  std::vector<WorkRequest> requests_;
  std::vector<Sge> sges_;
  std::size_t first_request_ = 0;
  std::size_t last_request_ = 0;

  Ring<QueuedWrite> writes_;
  // These are positions in `writes_`. The writes before each have reached that stage.
  std::uint64_t sent_ = 0;
  std::uint64_t done_ = 0;
  std::uint64_t announced_ = 0;  ///< Used only with `flush_`: their immediates have been posted.
  // These count immediates, and wrap.
  std::uint32_t counts_sent_ = 0;
  std::uint32_t counts_acknowledged_ = 0;
  std::uint32_t counts_finished_ = 0;

  Ring<PostedChain> chains_;
  std::uint32_t requests_in_flight_ = 0;
  Instant quiet_since_ = kNever;
  std::uint64_t uncounted_traffic_ = 0;
};

}  // namespace crossdock
