#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/memory/gpu_ordering.h"
#include "engine/os/mutex.h"
#include "engine/owner/lending.h"
#include "engine/owner/remote_holder.h"
#include "engine/stream/server_host.h"

namespace crossdock {

/// A ticket, as its owner knows it.
class Export : public ExportedMemory {
 public:
  const Credential& credential() const { return credential_; }
  /// Whether the ticket has been revoked and fenced, so that nothing touches its memory any more.
  bool retired() const { return retired_; }

 private:
  friend class ExportTable;

  /// A holder on this host. It copies by itself, and counts its copies in its control page.
  struct LocalHolder {
    std::shared_ptr<PeerPage> page;
    std::uint32_t inflight_slot;

    auto operator<=>(const LocalHolder&) const = default;
  };

  /// The GPU work that the owner had queued when it exported the ticket. No access is served before that is done.
  struct PriorWork {
    GpuWorks works;  ///< Until the first `open`, from which on a GpuCall polls them.
    std::optional<Error> failure;
    std::set<std::weak_ptr<RpcServer>, std::owner_less<>> waiting;
  };

  Credential credential_;
  Access access_ = Access::read_write;
  std::atomic<bool> retired_ = false;

  // The export table's lock guards the rest.
  Span::Sources regions_;
  std::unique_ptr<PriorWork> prior_work_;             ///< Null once the work is known to be done.
  std::map<LocalHolder, std::string> local_holders_;  ///< With their labels.
  std::map<const PeerState*, std::shared_ptr<RemoteHolder>> remote_holders_;
  std::size_t holders_after_sweep_ = 0;
  Duration timeout_ = Duration::max();  ///< The shortest of its revokes'.
};

using Exports = std::vector<std::shared_ptr<Export>>;

/// The tickets that an endpoint has issued, and who holds each. Thread-safe. It may be called under a peer's lock, but
/// for `try_to_retire`.
///
/// A ticket is valid until it is withdrawn. It is then retiring until all of its holders are fenced.
class ExportTable {
 public:
  /// What `grant` needs of the peer that opens a ticket. The caller holds that peer's lock.
  struct Holder {
    Pairing& pairing;
    const std::shared_ptr<Session>& session;
    const DirectAccess& access;
    std::set<BufferId>& known_buffers;  ///< Gets those that the peer must be told to forget when they go.
  };

  /// A buffer of a valid ticket, for a backend to make a handle of.
  struct SharedBuffer {
    std::shared_ptr<Export> exported;
    std::shared_ptr<const Buffer> buffer;
    bool writable = false;
  };

  ExportTable(LocalEndpoint& endpoint, const RegionTable& regions, std::function<void(BufferId)> on_buffer_dropped)
      : endpoint_(endpoint), regions_(regions), lending_(endpoint, std::move(on_buffer_dropped)) {}

  /// Called for each region that the user registers, before any ticket covers it.
  void add_region(RegionState& region);
  Credential add(const Span& span, Access access, GpuWorks prior_work);
  std::size_t count() const;

  /// Returns the ticket's key, if the proof is of a valid ticket.
  std::optional<Key> key_of(const TicketProof& proof, TicketProver& scope) const;
  /// Throws unless the ticket is valid, allows that access, and has no GPU work left before it.
  std::shared_ptr<Export> admit(const TicketProof& proof, TicketProver& scope, Access wanted) const;

  /// Records a holder, and says which of the memory it may touch directly. Returns nothing while there is GPU work
  /// before the ticket; the holder's RpcServer is retried once that has ended.
  std::optional<Grant> grant(const OpenCall& call, const Holder& holder);
  /// Throws unless the ticket is valid, and the buffer may be shared with the peer in that way.
  SharedBuffer share(const ExportMemoryCall& call, TicketProver& scope, const MemorySharing& sharing,
                     const PeerInfo& peer);

  /// These make tickets invalid. They return those of them that are retiring, whether from this call or an earlier one.
  /// The first throws std::invalid_argument if the ticket is valid and the key is not its own.
  Exports withdraw(const Credential& credential, Duration timeout);
  Exports withdraw_covering(const RegionState& region, Duration timeout);
  Exports withdraw_all(Duration timeout);

  Exports retiring() const;
  /// Takes the next step in fencing a withdrawn ticket's holders, and retires it if all are fenced. Returns who may
  /// still be touching the memory; empty if nobody. It takes peers' locks one at a time, so the caller holds no lock.
  std::string try_to_retire(Export& exported);

 private:
  using Table = std::unordered_map<TicketId, std::shared_ptr<Export>>;

  std::shared_ptr<Export> find(const TicketProof& proof, TicketProver& scope) const;
  std::shared_ptr<Export> find_valid(const TicketProof& proof, TicketProver& scope) const;
  void await_prior_work(const std::shared_ptr<Export>& exported, Pairing& pairing);
  void on_prior_work_ended(Export& exported, const std::optional<Error>& failure);
  Grant describe(Export& exported, const Holder& holder);
  static void sweep_holders(Export& exported);
  void withdraw(TicketId ticket, Duration timeout, Exports& retiring);
  void retire(Export& exported);

  LocalEndpoint& endpoint_;
  const RegionTable& regions_;

  mutable os::RankedMutex<os::LockRank::export_table> mutex_;
  Lending lending_;
  Table valid_;
  Table retiring_;
  std::unordered_map<const RegionState*, std::unordered_set<TicketId>> by_region_;
};

}  // namespace crossdock
