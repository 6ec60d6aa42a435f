#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "engine/transport/backend.h"

namespace crossdock {

/// The owner's ends of one holder's rails. Used under that peer's lock.
class ServedRails {
 public:
  explicit ServedRails(os::Executor& blocking_pool) : blocking_pool_(blocking_pool) {}

  /// Replaces any rail between the same NICs of the same transport. Throws if there are too many.
  void add(const RailCall& call, std::unique_ptr<AcceptedRail>& rail);
  /// Closes the rail that the call names, unless another has replaced it.
  void remove(const RailCall& call);
  void close(std::uint64_t up_to_epoch = -1ULL);

  /// Whether a write may still land through a rail that was closed. It needs no lock.
  bool closing() const { return *closing_ > 0; }
  std::size_t count() const { return rails_.size(); }

 private:
  struct Served {
    std::uint64_t epoch = 0;
    std::unique_ptr<AcceptedRail> rail;
  };

  void destroy_later(std::unique_ptr<AcceptedRail> rail);

  os::Executor& blocking_pool_;
  std::map<std::pair<std::string, NicPair>, Served> rails_;
  /// Shared with the rails that are being destroyed, which may outlive the peer.
  const std::shared_ptr<std::atomic<std::size_t>> closing_ = std::make_shared<std::atomic<std::size_t>>(0);
};

}  // namespace crossdock
