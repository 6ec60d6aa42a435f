#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/initiator/gpu_event_poller.h"
#include "engine/memory/access_guard.h"
#include "engine/memory/region.h"
#include "engine/wire/protocol.h"

namespace crossdock {

class GpuCall;
class Session;

/// A ticket, as its owner knows it.
struct Export {
  /// A holder that copies by itself, and counts its copies in its control page.
  struct Neighbour {
    std::shared_ptr<PeerPage> page;
    std::uint32_t slot;

    auto operator<=>(const Neighbour&) const = default;
  };
  /// One that copies by itself from elsewhere, or through NICs, and must be asked to drain.
  struct Distant {
    std::shared_ptr<PeerState> peer;
    std::weak_ptr<Session> session;  ///< That carried the grant.
    bool local = false;
    bool asking = false;
    Instant first_asked = kNever;
    Instant drained = kNever;

    bool fenced() const;
  };

  // Constant, so connections read them without the lock.
  Credential credential;
  Access access = Access::read_write;
  Layout layout;  ///< Addresses; the tags index `places` and `regions`.
  std::vector<Place> places;
  /// The owner's own threads touch the memory only from inside it.
  AccessGuard guard;

  Span::Sources regions;
  /// What the owner had queued; null once it is known to be done. No access is served before then.
  std::shared_ptr<GpuWorks> unfinished;
  std::shared_ptr<GpuCall> awaiting;            ///< Polls that work, from the first `open` on.
  std::map<Neighbour, std::string> neighbours;  ///< With their labels.
  std::size_t neighbours_after_sweep = 0;
  std::map<const PeerState*, std::shared_ptr<Distant>> distant;
  std::size_t distant_after_sweep = 0;
  Duration timeout = Duration::max();  ///< The least of its revocations'.
};

/// The tickets that an endpoint has issued, and their revocation. Used under its lock.
class Exports {
 public:
  explicit Exports(Core& core);

  Credential add(const Span& span, Access access, GpuWorks unfinished);
  /// Null unless the ticket is valid.
  std::shared_ptr<Export> find(const Credential& credential) const;
  /// Throws unless the ticket is valid and allows that access.
  std::shared_ptr<Export> admit(const Credential& credential, Access wanted = {}) const;
  /// Records a holder. The grant says which of the memory it may touch directly.
  Grant grant(Export& exported, const std::shared_ptr<Session>& session, std::uint32_t claim_slot);
  /// Whether the peer may reach memory through NICs: no backend that it prefers would take everything.
  bool lends_by_rails(const PeerInfo& peer) const;

  /// Throws std::invalid_argument if the ticket is in use and the key is not its own.
  Transfer revoke(const Credential& credential);
  /// The transfer succeeds once all of them are fenced.
  Transfer revoke(const std::vector<TicketId>& tickets, Duration timeout);
  Transfer revoke_all(Duration timeout);
  /// After the threads have stopped.
  void clear();
  std::size_t count() const { return live_.size(); }

 private:
  struct Revocation {
    std::shared_ptr<TransferState> operation;
    Duration timeout;
    std::vector<TicketId> tickets;
    Instant began;
  };

  /// Who may still be touching the memory; empty if nobody.
  std::string straggler(Export& exported);
  void ask_to_drain(const Export& exported, const std::shared_ptr<Export::Distant>& holder);
  bool retire_if_fenced(TicketId ticket);
  void time_out(const Revocation& revocation);
  os::Next poll();

  Core& core_;
  std::unordered_map<TicketId, std::shared_ptr<Export>> live_;
  /// Revoked, and not yet fenced.
  std::unordered_map<TicketId, std::shared_ptr<Export>> retiring_;
  std::vector<Revocation> revocations_;
  Instant last_revoked_;
  bool stopped_ = false;
  std::shared_ptr<os::Task> poller_;
};

/// The address of a word of the ticket, and where it is. Throws unless it is whole and aligned.
std::pair<std::uint64_t, std::uint32_t> locate_word(const Layout& layout, std::uint64_t offset);

}  // namespace crossdock
