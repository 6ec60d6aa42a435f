#pragma once

#include <array>
#include <memory>
#include <vector>

#include "engine/channel/biased_mutex.h"
#include "engine/channel/gpu_writes.h"
#include "engine/channel/id_table.h"
#include "engine/channel/nic_receiver.h"
#include "engine/channel/nic_sender.h"
#include "engine/channel/target_ends.h"

namespace crossdock {

/// What a Channel refers to. The channel's lock guards all of its state, and each public method takes that lock itself.
/// channel_data.cc has the calls of the channel's thread, and channel_state.cc has the others.
class ChannelState : public std::enable_shared_from_this<ChannelState> {
 public:
  struct Target {
    Channel::TargetId id{};
    std::uint64_t nbytes = 0;
    std::uint32_t counters = 0;
    std::uint32_t unpolled = 0;  ///< Writes that have been posted, and whose completions have not been polled.
    /// Keeps the first error. It copies the text, which copies of an Error share by a count that ThreadSanitizer can't
    /// see.
    void set_error(const Error& why) {
      if (!error) error.emplace(why.fault(), why.what());
    }

    std::optional<Error> error;

    /// With neither of these two, the writes are ordinary transfers.
    std::unique_ptr<NicSender> nic;
    std::shared_ptr<const MappedTarget> mapped;
    bool busy = false;         ///< The target is among those whose NIC is polled.
    bool nic_stopped = false;  ///< The NIC's writes only wait for the end to finish.

    std::shared_ptr<const TargetSpans> spans;
    std::shared_ptr<TargetEnd> end;  ///< Null once it has finished.
    std::array<const RemoteState*, 2> remotes{};
    std::string_view path;
  };

  /// One of this endpoint's NICs.
  using NicId = std::pair<NicSet*, std::size_t>;

  /// `keeper` owns `endpoint`. Throws std::invalid_argument if the options are out of range.
  ChannelState(std::shared_ptr<void> keeper, LocalEndpoint& endpoint, const ChannelOptions& options);

  // These need no lock.
  LocalEndpoint& endpoint() const { return endpoint_; }
  const std::shared_ptr<void>& keeper() const { return keeper_; }
  const ChannelOptions& options() const { return options_; }
  /// Whoever adds a source or a target holds this, so that every source has keys for every target's NIC. Closing never
  /// takes it. It comes before the channel's lock.
  std::mutex& setup_mutex() { return setup_mutex_; }

  Channel::PostResult post(const Channel::Write& write) noexcept;
  void submit() noexcept;
  std::size_t poll(std::span<Channel::Completion> out) noexcept;
  int arm();

  // Those that add something throw std::invalid_argument if the channel is closed.
  std::vector<NicId> nics_in_use();
  Channel::SourceId add_source(const Span& memory, const std::map<NicId, KeyTable>& keys);
  std::vector<std::pair<Channel::SourceId, Span>> sources();
  /// `keys` has those of the sources, if a NIC reaches the target. The target is left alone if the call throws.
  Channel::TargetId add_target(std::unique_ptr<Target>& target, const std::map<Channel::SourceId, KeyTable>& keys);
  void add_counters(const Span& words);
  /// Returns how many of these bytes are in the first of the channel's spans of counters that has any.
  std::uint64_t counter_bytes_in(std::uint64_t address, std::uint64_t nbytes);
  /// Adds the owner's end of a peer's target. `receiver` is null unless a NIC carries the writes.
  void add_holder(const std::shared_ptr<TargetEnd>& end, NicReceiver* receiver);
  void remove_holder(const TargetEnd& end);

  std::optional<Error> error(Channel::TargetId id);
  std::string path(Channel::TargetId id);

  // These two are for the holder's end of a target.
  /// Returns the target's queue pair, if it has one, and whether any write on it was unfinished.
  std::pair<std::unique_ptr<QueuePairs>, bool> release_target(Channel::TargetId id);
  void finish_target(Channel::TargetId id, const Error& why);

  // These block until the writes in question have ended. The first two do nothing if there is no such id.
  void remove_source(Channel::SourceId id);
  void remove_target(Channel::TargetId id);
  void on_region_closed(const RegionState& region);
  void on_remote_closed(const RemoteState& remote);
  /// `told` is what the peers hear, which write to this channel's counters.
  void close(const Error& why, const Error& told);

 private:
  struct Source {
    Channel::SourceId id{};
    Span memory;
    bool removing = false;
  };
  struct Holder {
    std::shared_ptr<TargetEnd> end;
    NicReceiver* receiver = nullptr;
    bool failed = false;
  };

  // These run under the channel's lock.
  void post_without_nic(Target& target, const Source* source, const Channel::Write& write);
  void progress();
  /// Calls the function on the target's NIC. If that throws, the target's end is stopped.
  template <class Function>
  void use_nic(Target& target, const Function& function);
  void on_write_ended(const Channel::Write& write, const Error* error);
  void fail_target(Channel::TargetId id, const Error& error);
  Duration longest_sleep();
  void require_open() const;
  Target& target_of(Channel::TargetId id) const;

  os::Next progress_gpu_if_unpolled();
  void cancel_target(Channel::TargetId id, const Error& why);
  /// Returns once none of those writes is a transfer or a GPU's copy any more.
  void cancel_writes(const WriteFilter& chosen);

  const std::shared_ptr<void> keeper_;
  LocalEndpoint& endpoint_;
  const ChannelOptions options_;
  std::mutex setup_mutex_;
  const std::shared_ptr<ChannelWakeup> wakeup_ = std::make_shared<ChannelWakeup>();
  std::atomic<bool> gpu_was_polled_ = false;

  BiasedMutex mutex_;
  bool closed_ = false;
  IdTable<Channel::SourceId, Source> sources_;
  IdTable<Channel::TargetId, Target> targets_;
  std::vector<Target*> busy_;  ///< It has room for every target.
  ChannelCompletions completions_;
  TransferWrites transfers_;
  GpuWrites gpu_;
  bool gpu_is_watched_ = false;

  std::vector<Span> counters_;
  std::vector<Holder> holders_;
  /// The sum of the counters at the last `arm`, and when that last changed.
  std::uint64_t counters_sum_ = 0;
  Instant counters_changed_;
};

}  // namespace crossdock
