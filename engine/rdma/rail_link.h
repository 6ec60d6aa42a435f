#pragma once

// The "one-sided" path: the link that owns the rails to one peer.

#include <list>
#include <map>
#include <memory>

#include "engine/rdma/key_fetcher.h"
#include "engine/rdma/rail.h"
#include "engine/transport/backoff.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

/// Carries one-sided reads and writes to one peer, striped over rails. The link opens the rails that are nearest to
/// each transfer's memory, and opens the next nearest only once all of those have failed. Used under the peer's lock.
///
/// When a rail fails while in use, the link stops all its rails, so that one fence covers everything that was in
/// flight. The unfinished bytes go back to the engine, which posts them here again for the rails that still work. If
/// none works, the link is down.
class RailLink final : public PeerLink {
 public:
  RailLink(LinkHost& host, std::string_view transport, NicSet& nics);
  ~RailLink() override;

  bool declines(const SubTransfer& sub_transfer) const override;
  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  Instant last_progress(const SubTransfer& sub_transfer) const override;
  bool interrupt() override;
  void resume() override;
  void progress(Instant now) override;
  std::size_t connections() const override;
  bool ends_with_session() const override { return true; }
  std::vector<std::string> condition() const override;

  // Rails call these. A call from a rail that the link has stopped is ignored.
  void rail_opened(const Rail& rail, std::string address);
  void rail_came_up(const Rail& rail);
  void rail_failed(const Rail& rail, const Error& why, bool was_up);
  /// Closes both ends of a rail that has nothing in flight. `their_address` is that of the owner's end.
  void rail_went_idle(const Rail& rail, const std::string& their_address);
  /// How long a rail may now complete nothing before it has failed.
  Duration stall_timeout(bool is_up) const;

 private:
  /// What the link knows of one pair of NICs that it wants a rail for, across the rails that it has made for that pair.
  struct RailStatus {
    std::shared_ptr<Rail> rail;
    std::shared_ptr<RpcCall> call;  ///< The call that asks the owner to connect its end.
    bool up = false;
    bool has_been_up = false;
    std::optional<Error> failure;  ///< The last failure, until a rail is up again.
    Backoff backoff;
  };
  /// The rails for some memory. It holds until a rail fails, returns or closes, or until a port becomes active.
  struct Choice {
    PairChoice pairs;
    bool opened = false;  ///< Whether all of the pairs are in `rails_`.
  };
  /// The memory's affinity, and whether its local bytes go through the rails' bounce buffers.
  using Demand = std::pair<Affinity, bool>;
  struct UnfinishedJobs;

  RailStatus* status_of(const Rail& rail);
  std::string describe(NicPair pair) const;
  std::shared_ptr<Striper::Job> job_for(const std::shared_ptr<const SubTransfer>& sub_transfer) const;
  void learn_their_nics(const std::vector<NicAddress>& addresses);
  Choice& choice_for(const Demand& demand);
  void open(Choice& choice);
  void pass_on(const SubTransfer& sub_transfer, const Demand& demand);
  const std::shared_ptr<Striper>& striper();
  void on_rail_reply(RailStatus& status, const RpcReply& reply);
  void on_failure_in_use(const Error& why);
  /// The failure that best says why no rail works.
  const Error& outage_reason() const;
  void stop_rail(RailStatus& status);
  void drop_rail(RailStatus& status);

  NicSet& nics_;
  KeyFetcher fetcher_;
  const std::vector<NicAddress>* our_nics_ = nullptr;  ///< Those for which the choices were made.
  std::vector<NicAddress> their_nics_;
  Instant their_nics_listed_;
  std::map<Demand, Choice> choices_;
  std::map<NicPair, RailStatus> rails_;
  bool all_started_ = false;            ///< Whether every pair has a rail, so that `progress` has nothing to do.
  unsigned failures_without_data_ = 0;  ///< Counts rails that failed in a row with no bulk data moved between them.
  Instant last_failure_in_use_;
  /// These two are made when first needed, and are replaced whenever the rails are stopped.
  std::shared_ptr<Striper> striper_;
  std::shared_ptr<UnfinishedJobs> unfinished_jobs_;
  Instant last_progress_;
};

}  // namespace crossdock
