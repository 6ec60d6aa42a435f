#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "engine/transport/backend.h"

namespace crossdock {

/// Some of an endpoint's backends, as a bit for each rank.
using BackendSet = std::uint32_t;

/// The backends that one endpoint uses, ranked from the best down. Immutable.
class BackendList {
 public:
  /// Makes those that the settings ask for and this machine has. Throws if that leaves none.
  explicit BackendList(const BackendContext& context);

  std::size_t size() const { return backends_.size(); }
  Backend& operator[](std::size_t rank) const { return *backends_[rank]; }
  auto begin() const { return backends_.begin(); }
  auto end() const { return backends_.end(); }

  /// Null if the endpoint has no backend of that name.
  Backend* find(std::string_view name) const;
  BackendSet only(std::string_view name) const;
  std::vector<std::string> names() const;
  bool use_local_sockets() const { return use_local_sockets_; }

  /// Why the endpoint has no backend of that name.
  std::string absence_reason(std::string_view name) const;

  /// Why the backend can carry nothing to this peer; empty if it may.
  static std::string unreachable_reason(const Backend& backend, const PeerInfo& peer);
  /// Throws `no_route`, with each backend's reason, unless one of them may reach the peer.
  void require_reach(const PeerInfo& peer) const;

 private:
  std::vector<std::unique_ptr<Backend>> backends_;
  std::map<std::string_view, std::string> unavailable_;  ///< Why each that was wanted can't be used.
  bool use_local_sockets_ = false;
};

}  // namespace crossdock
