#pragma once

// The "one-sided" path: the link that owns the rails to one peer.

#include <list>
#include <map>
#include <memory>

#include "engine/rdma/rail.h"
#include "engine/transport/backoff.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

/// Carries one-sided reads and writes to one peer, striped over rails. The link registers local memory, and keeps the
/// rails connected. Used under the peer's lock.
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

  // Rails call these three. A call from a rail that the link has stopped is ignored.
  void rail_opened(const Rail& rail, std::string address);
  void rail_came_up(const Rail& rail);
  void rail_failed(const Rail& rail, const Error& why, bool was_up);

 private:
  /// What the link knows of one pair of NICs, across the rails that it has made for that pair.
  struct RailStatus {
    std::shared_ptr<Rail> rail;
    std::shared_ptr<RpcCall> call;  ///< The call that asks the owner to connect its end.
    bool up = false;
    bool has_been_up = false;
    std::optional<Error> failure;  ///< The last failure, until a rail is up again.
    Backoff backoff;
  };
  struct UnfinishedJobs;

  RailStatus* status_of(const Rail& rail);
  std::string describe(NicPair pair) const;
  std::shared_ptr<Striper::Job> job_for(const std::shared_ptr<const SubTransfer>& sub_transfer) const;
  std::shared_ptr<os::Task> submit(std::shared_ptr<Striper::Job> job);
  const std::shared_ptr<Striper>& striper();
  void ensure_registered(const std::shared_ptr<const SubTransfer>& sub_transfer);
  void on_registered(const std::shared_ptr<const SubTransfer>& sub_transfer, const std::string& failure);
  void on_rail_reply(RailStatus& status, const RpcReply& reply);
  void stop_rail(RailStatus& status);
  void drop_rail(RailStatus& status);

  NicSet& nics_;
  std::vector<NicAddress> their_nics_;
  std::set<Affinity> affinities_;
  std::map<NicPair, RailStatus> rails_;
  bool all_started_ = false;            ///< Whether every pair has a rail, so that `progress` has nothing to do.
  unsigned failures_without_data_ = 0;  ///< Counts rails that failed in a row with no bulk data moved between them.
  /// These two are made when first needed, and are replaced whenever the rails are stopped.
  std::shared_ptr<Striper> striper_;
  std::shared_ptr<UnfinishedJobs> unfinished_jobs_;
  std::set<const SubTransfer*> registering_;  ///< These wait for their local memory to be registered.
  Instant last_progress_;
};

}  // namespace crossdock
