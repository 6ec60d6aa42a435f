#pragma once

#include <list>
#include <map>
#include <memory>

#include "engine/rdma/rail.h"
#include "engine/transport/backoff.h"
#include "engine/transport/peer_link.h"

namespace crossdock {

/// One-sided reads and writes to one peer, striped over rails. It registers local memory, and keeps the rails up.
///
/// When a rail fails at work, all are given up, since one fence then covers everything; what is unfinished goes back to
/// the core, and returns here to the rails that still work. If none does, the link is down.
class RailLink final : public PeerLink {
 public:
  RailLink(LinkHost& host, std::string_view transport, NicSet& nics);

  bool declines(const SubTransfer& sub_transfer) const override;
  Posted post(const std::shared_ptr<const SubTransfer>& sub_transfer, bool may_copy) override;
  Instant last_progress(const SubTransfer& sub_transfer) const override;
  bool interrupt() override;
  void resume() override;
  void progress(Instant now) override;
  std::size_t connections() const override;
  bool ends_with_session() const override { return true; }
  std::vector<std::string> condition() const override;

  // What rails report. One that has been given up is ignored.
  void rail_opened(const Rail& rail, std::string card);
  void rail_came_up(const Rail& rail);
  void rail_failed(const Rail& rail, const Error& why, bool was_up);

 private:
  struct Track {
    std::shared_ptr<Rail> rail;
    std::shared_ptr<RpcCall> call;
    bool up = false;
    bool has_been_up = false;
    std::optional<Error> trouble;  ///< Until it is up again.
    Backoff backoff;
  };
  struct Parting;

  Track* track_of(const Rail& rail);
  std::string title(NicPair pair) const;
  std::shared_ptr<Striper::Job> job_for(const std::shared_ptr<const SubTransfer>& sub_transfer) const;
  std::shared_ptr<os::Task> submit(std::shared_ptr<Striper::Job> job);
  const std::shared_ptr<Striper>& striper();
  void ensure_registered(const std::shared_ptr<const SubTransfer>& sub_transfer);
  void on_enrolled(const std::shared_ptr<const SubTransfer>& sub_transfer, const std::string& failure);
  void on_answer(Track& track, const RpcReply& reply);
  void give_up(Track& track);

  NicSet& nics_;
  std::vector<NicAddress> their_nics_;
  std::set<Affinity> affinities_;
  std::map<NicPair, Track> tracks_;
  bool all_started_ = false;
  unsigned fruitless_ = 0;  ///< Failures in a row with no bulk data between them.
  std::shared_ptr<Striper> striper_;
  std::shared_ptr<Parting> parting_;
  std::set<const SubTransfer*> enrolling_;
  Instant last_progress_;
};

}  // namespace crossdock
